"""The limit that all queues share, which keeps stuck models from starving the others.

A waiting request holds shared memory and, usually, a connection. Each queue has its own limits, but
a few full queues would use up both. So there is also a limit on the total. While that is exceeded,
the queue with the largest and oldest backlog has to refuse its newest requests.

The inputs of a running batch cannot be freed. So when long batches hold much memory, the limit on
the queues' bytes is lowered.
"""

from typing import Final, Protocol

from msgspec import Struct

from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.timers import NEVER, SECOND_NS, Timers

# A queue refuses nothing for this limit until its oldest request has waited this long.
MIN_WAIT_NS: Final = SECOND_NS
ALL_QUEUES_FULL: Final = (
    "Exceeds maximum queue size: it is behind with its requests, and all queues together are full"
)


class QueueUsage(Struct):
    """What is waiting in one queue."""

    requests: int
    size_bytes: int
    oldest_ns: int  # When the oldest of the requests arrived.


class SpaceUser(Protocol):
    """Keeps requests waiting: a `Dispatcher`, or an ensemble with tensors kept for later steps."""

    def usage(self) -> QueueUsage | None:
        """Return what is waiting, or None if there is no request that could be refused."""

    def refuse_newest(self) -> None:
        """Refuse one waiting request, to make room for the requests of other models."""


class QueueSpace:
    """Counts what waits in all queues. Each queue reports its changes with `add` and `remove`."""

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
        """Raise the limit if necessary, for a model whose config asks for a queue this long."""
        self.max_requests = max(self.max_requests, 2 * requests)

    def count_running(self, more_bytes: int) -> None:
        """Note a change in the bytes of inputs that long batches hold. It may be negative."""
        self._running_bytes += more_bytes
        excess_bytes = max(0, self._running_bytes - self._usual_max_bytes // 2)
        self.max_bytes = max(0, self._usual_max_bytes - excess_bytes)
        self.add(0, 0)  # Checks the total against the new limit.

    def join(self, user: SpaceUser) -> None:
        self._users[user] = None

    def leave(self, user: SpaceUser) -> None:
        del self._users[user]

    def add(self, requests: int, size_bytes: int) -> None:
        self.requests += requests
        self.size_bytes += size_bytes
        if self.size_bytes > self.max_bytes or self.requests > self.max_requests:
            # Idle workers get to take their batches before anything is refused.
            self._timers.wake_last(self)

    def remove(self, requests: int, size_bytes: int) -> None:
        self.requests -= requests
        self.size_bytes -= size_bytes

    def advance(self, now_ns: int) -> None:
        """Have queues refuse requests, one at a time, until the total is within the limits."""
        while self.size_bytes > self.max_bytes or self.requests > self.max_requests:
            by_size = self.size_bytes > self.max_bytes
            usages = {one: usage for one in self._users if (usage := one.usage())}
            if sum(usage.requests for usage in usages.values()) <= 1:
                return  # One request may be of any size that fits in shared memory.
            # A queue's weight is its backlog multiplied by the age of its oldest request.
            weights = {
                one: (usage.size_bytes if by_size else usage.requests) * (now_ns - usage.oldest_ns)
                for one, usage in usages.items()
                if now_ns - usage.oldest_ns >= MIN_WAIT_NS
            }
            if max(weights.values(), default=0) <= 0:
                due = (usage.oldest_ns + MIN_WAIT_NS for usage in usages.values())
                self._timers.wake_at(self, min((at for at in due if at > now_ns), default=NEVER))
                return
            max(weights, key=weights.__getitem__).refuse_newest()
