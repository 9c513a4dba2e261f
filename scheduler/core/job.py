"""A request, from the moment that the scheduler has it until its inputs are released."""

from collections.abc import Hashable
from typing import Protocol

from shoal.config.logs import quote
from shoal.ipc.messages import Infer, Reply


class Client(Protocol):
    def deliver(self, job: "Job", reply: Reply) -> None:
        """Take a reply, and with it the duty to have its outputs freed."""


class Queue(Protocol):
    def submit(self, job: "Job") -> None: ...

    def count_refusal(self) -> None: ...

    def cancel(self, job: "Job") -> None: ...


class Job:
    __slots__ = ("arrived_ns", "cancelled", "client", "infer", "lane", "queue", "suspect")

    def __init__(self, infer: Infer, client: Client, arrived_ns: int) -> None:
        self.infer = infer
        self.client = client
        self.arrived_ns = arrived_ns
        self.queue: Queue | None = None  # Where it waits, while it does.
        self.lane: Hashable = None
        self.cancelled = False
        self.suspect = False  # Whether it was in a batch that failed.

    def cancel(self) -> None:
        """Drop the job if it is waiting. One that is running goes on, but is not run again."""
        self.cancelled = True
        if self.queue is not None:
            self.queue.cancel(self)

    @property
    def label(self) -> str:
        details = self.infer.details
        return quote(details.id) if details and details.id else "(no id)"
