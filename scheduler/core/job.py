"""A request, from the moment that the scheduler has it until its inputs are released."""

from collections.abc import Hashable
from typing import Protocol

from shoal.config.logs import quote
from shoal.ipc.messages import Infer, Reply


class Client(Protocol):
    def deliver(self, job: "Job", reply: Reply) -> None:
        """Take a reply, and with it the duty to have its outputs freed."""


class Entrance(Protocol):
    def submit(self, job: "Job", alone: bool = False) -> None:
        """Take a job that was checked against the model's spec, and hold its inputs.

        `alone` says that no other came with it.
        """

    def count_refusal(self) -> None: ...


class Queue(Protocol):
    def cancel(self, job: "Job") -> None: ...


class Runner(Protocol):
    def cancel(self, job: "Job") -> None: ...

    def credit(self, job: "Job", size_bytes: int) -> None: ...


class Job:
    __slots__ = (
        "answered",
        "arrived_ns",
        "begun",
        "cancelled",
        "client",
        "infer",
        "lane",
        "queue",
        "runner",
        "suspect",
    )

    def __init__(self, infer: Infer, client: Client, arrived_ns: int) -> None:
        self.infer = infer
        self.client = client
        self.arrived_ns = arrived_ns
        self.queue: Queue | None = None  # Where it waits, while it does.
        self.runner: Runner | None = None  # Who has it after that.
        self.lane: Hashable = None
        self.cancelled = False
        self.suspect = False  # Whether it was in a batch that failed.
        self.begun = False  # Whether it has had a response, or been rescheduled.
        self.answered = False  # Whether it has had its last.

    def cancel(self) -> None:
        """Drop the job if it is waiting. Otherwise the model is told, and it is not run again."""
        if self.cancelled or self.answered:
            return
        self.cancelled = True
        if holder := self.queue or self.runner:
            holder.cancel(self)

    def credit(self, size_bytes: int) -> None:
        if self.runner is not None and not self.answered:
            self.runner.credit(self, size_bytes)

    @property
    def label(self) -> str:
        details = self.infer.details
        return quote(details.id) if details and details.id else "(no id)"
