"""Counts each frontend's connections, so that the frontend with the fewest accepts the next.

Left to the kernel, whichever frontend is awake accepts all the connections that a client opens at
once. They last for hours, so one frontend is saturated while the others idle.

The counts are only advice. A frontend that has hung or died delays one connection, and no more.
"""

import mmap
from collections.abc import Collection
from typing import Final

MAX_WAIT_NS: Final = 5_000_000  # How long to wait for a frontend with fewer connections to accept.

_SLACK_DIVISOR: Final = 8  # Counts within an eighth of each other are even enough.
_VACANT: Final = (1 << 63) - 1  # The count of an unused slot, which is never the lowest.


class ConnectionCounts:
    """A table in memory that Gunicorn's arbiter creates, and the forked frontends share.

    Each frontend has a slot, with the number of its open connections and of all that it has
    accepted.
    """

    def __init__(self, frontends: int) -> None:
        slots = 2 * frontends  # After SIGHUP, the old and the new frontends run at the same time.
        self.frontends = frontends
        counts = memoryview(mmap.mmap(-1, 16 * slots)).cast("q")
        self.open, self.accepted = counts[:slots], counts[slots:]
        for index in range(slots):
            self.open[index] = _VACANT

    def free_slot(self, taken: Collection["CountSlot"]) -> "CountSlot":
        """Return an unused slot. If none is left, return a private one, which never waits."""
        used = {slot.index for slot in taken if slot.counts is self}
        free = next((index for index in range(len(self.open)) if index not in used), None)
        return CountSlot(ConnectionCounts(1), 0) if free is None else CountSlot(self, free)


class CountSlot:
    """One frontend's entry in the `ConnectionCounts`."""

    def __init__(self, counts: ConnectionCounts, index: int) -> None:
        self.counts = counts
        self.index = index
        self.alone = counts.frontends == 1
        # The slots that this frontend last waited for, each with its accepted count at the time.
        self._awaited: list[tuple[int, int]] = []
        self._wait_until_ns = 0

    def set_open(self, connections: int) -> None:
        self.counts.open[self.index] = connections

    def note_accepted(self) -> None:
        self.counts.accepted[self.index] += 1

    def vacate(self) -> None:
        self.set_open(_VACANT)

    def should_wait(self, now_ns: int) -> bool:
        """Return whether to leave a pending connection to another frontend for now."""
        counts, accepted = self.counts.open.tolist(), self.counts.accepted
        fewest = min(counts)
        if counts[self.index] <= fewest + fewest // _SLACK_DIVISOR:
            return False
        awaited = [(slot, accepted[slot]) for slot, count in enumerate(counts) if count == fewest]
        # If the same frontends have accepted nothing since the last wait began, they may have hung,
        # so the wait is not renewed.
        if awaited != self._awaited:
            self._awaited, self._wait_until_ns = awaited, now_ns + MAX_WAIT_NS
        return now_ns < self._wait_until_ns
