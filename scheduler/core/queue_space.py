"""Keeps models that are stuck from taking the room that the others need.

A waiting request holds shared memory and, usually, a connection. Each queue has its own limits, but
a few full queues would use up both. So all queues also share one limit. Beyond it, the queue with
the largest and oldest backlog refuses its newest requests.

A running batch cannot give its inputs back. When long batches hold many, the queues get less.
"""

from typing import Final, Protocol

from msgspec import Struct

from shoal.scheduler.core.agenda import NEVER, SECOND_NS, Agenda
from shoal.scheduler.core.limits import Limits

PATIENCE_NS: Final = SECOND_NS  # A queue whose oldest request is younger than this refuses none.
CROWDED: Final = (
    "Exceeds maximum queue size: it is behind with its requests, and all queues together are full"
)


class Usage(Struct):
    requests: int
    size_bytes: int
    oldest_ns: int  # When the oldest of them arrived.


class Occupant(Protocol):
    def usage(self) -> Usage | None:
        """None if it has no request that it could refuse."""

    def refuse_newest(self) -> None: ...


class QueueSpace:
    """Occupants keep `requests` and `size_bytes` up to date, and call `check` when they grow."""

    def __init__(self, limits: Limits, agenda: Agenda) -> None:
        self.occupants: dict[Occupant, None] = {}
        self.requests = 0
        self.size_bytes = 0
        self.max_requests = 2 * limits.queue_requests
        self.max_bytes = self._usual_max_bytes = max(
            limits.queue_bytes, limits.input_budget_bytes // 2
        )
        self._running_bytes = 0
        self._agenda = agenda

    def allow(self, requests: int) -> None:
        """A model's configuration asks for a queue of this length."""
        self.max_requests = max(self.max_requests, 2 * requests)

    def count_running(self, more_bytes: int) -> None:
        """The inputs that long batches hold have grown by this much, or shrunk."""
        self._running_bytes += more_bytes
        excess_bytes = max(0, self._running_bytes - self._usual_max_bytes // 2)
        self.max_bytes = max(0, self._usual_max_bytes - excess_bytes)
        self.check()

    def check(self) -> None:
        if self.size_bytes > self.max_bytes or self.requests > self.max_requests:
            self._agenda.wake_last(self)  # Once idle instances have taken what they can.

    def advance(self, now_ns: int) -> None:
        while (by_size := self.size_bytes > self.max_bytes) or self.requests > self.max_requests:
            usages = {one: usage for one in self.occupants if (usage := one.usage())}
            if sum(usage.requests for usage in usages.values()) <= 1:
                return  # One request may be of any size that fits in shared memory.
            weights = {
                one: (usage.size_bytes if by_size else usage.requests) * (now_ns - usage.oldest_ns)
                for one, usage in usages.items()
                if now_ns - usage.oldest_ns >= PATIENCE_NS
            }
            if max(weights.values(), default=0) <= 0:
                due = (usage.oldest_ns + PATIENCE_NS for usage in usages.values())
                self._agenda.wake_at(self, min((at for at in due if at > now_ns), default=NEVER))
                return
            max(weights, key=weights.__getitem__).refuse_newest()
