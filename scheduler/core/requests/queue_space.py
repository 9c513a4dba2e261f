"""Keeps models that are stuck from taking the room that the others need.

A waiting request holds shared memory and, usually, a connection. Each queue has its own limits, but
a few full queues would use up both. So all queues also share one limit. Beyond it, the queue with
the largest and oldest backlog refuses its newest requests.

A running batch cannot give its inputs back. When long batches hold many, the queues get less.
"""

from typing import Final, Protocol

from msgspec import Struct

from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.timers import NEVER, SECOND_NS, Timers

PATIENCE_NS: Final = SECOND_NS  # A queue whose oldest request is younger than this refuses none.
CROWDED: Final = (
    "Exceeds maximum queue size: it is behind with its requests, and all queues together are full"
)


class QueueUsage(Struct):
    requests: int
    size_bytes: int
    oldest_ns: int  # When the oldest of them arrived.


class SpaceUser(Protocol):
    def usage(self) -> QueueUsage | None:
        """None if it has no request that it could refuse."""

    def refuse_newest(self) -> None: ...


class QueueSpace:
    """Counts what waits in all queues. Each reports its changes with `add` and `remove`."""

    def __init__(self, limits: Limits, timers: Timers) -> None:
        self._users: dict[SpaceUser, None] = {}
        self.requests = 0
        self.size_bytes = 0
        self.max_requests = 2 * limits.queue_requests
        self.max_bytes = self._usual_max_bytes = max(
            limits.queue_bytes, limits.input_budget_bytes // 2
        )
        self._running_bytes = 0
        self._timers = timers

    def allow(self, requests: int) -> None:
        """A model's configuration asks for a queue of this length."""
        self.max_requests = max(self.max_requests, 2 * requests)

    def count_running(self, more_bytes: int) -> None:
        """The inputs that long batches hold have grown by this much, or shrunk."""
        self._running_bytes += more_bytes
        excess_bytes = max(0, self._running_bytes - self._usual_max_bytes // 2)
        self.max_bytes = max(0, self._usual_max_bytes - excess_bytes)
        self.add(0, 0)

    def join(self, user: SpaceUser) -> None:
        self._users[user] = None

    def leave(self, user: SpaceUser) -> None:
        del self._users[user]

    def add(self, requests: int, size_bytes: int) -> None:
        self.requests += requests
        self.size_bytes += size_bytes
        if self.size_bytes > self.max_bytes or self.requests > self.max_requests:
            self._timers.wake_last(self)  # Once idle instances have taken what they can.

    def remove(self, requests: int, size_bytes: int) -> None:
        self.requests -= requests
        self.size_bytes -= size_bytes

    def advance(self, now_ns: int) -> None:
        while (by_size := self.size_bytes > self.max_bytes) or self.requests > self.max_requests:
            usages = {one: usage for one in self._users if (usage := one.usage())}
            if sum(usage.requests for usage in usages.values()) <= 1:
                return  # One request may be of any size that fits in shared memory.
            weights = {
                one: (usage.size_bytes if by_size else usage.requests) * (now_ns - usage.oldest_ns)
                for one, usage in usages.items()
                if now_ns - usage.oldest_ns >= PATIENCE_NS
            }
            if max(weights.values(), default=0) <= 0:
                due = (usage.oldest_ns + PATIENCE_NS for usage in usages.values())
                self._timers.wake_at(self, min((at for at in due if at > now_ns), default=NEVER))
                return
            max(weights, key=weights.__getitem__).refuse_newest()
