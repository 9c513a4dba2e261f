"""How many connections each frontend has, so that the one with the fewest takes the next.

Left to the kernel, whichever frontend is awake takes all the connections that a client opens at
once. They last for hours, so one frontend is saturated while the others idle.

The counts are only advice. A frontend that has hung or died delays one connection, and no more.
"""

import mmap
from collections.abc import Collection
from typing import Final

PATIENCE_NS: Final = 5_000_000  # For a frontend with fewer connections to take a new one.

_SLACK_DIVISOR: Final = 8  # Counts within an eighth of each other are even enough.
_VACANT: Final = (1 << 63) - 1


class Tally:
    """Made in Gunicorn's arbiter. Its forks share the counts."""

    def __init__(self, frontends: int) -> None:
        seats = 2 * frontends  # After SIGHUP, old and new ones overlap.
        self.frontends = frontends
        counts = memoryview(mmap.mmap(-1, 16 * seats)).cast("q")
        self.open, self.accepted = counts[:seats], counts[seats:]
        for index in range(seats):
            self.open[index] = _VACANT

    def seat(self, taken: Collection["Seat"]) -> "Seat":
        """With none left, the frontend gets one by itself, and takes whatever comes."""
        used = {seat.index for seat in taken if seat.tally is self}
        free = next((index for index in range(len(self.open)) if index not in used), None)
        return Seat(Tally(1), 0) if free is None else Seat(self, free)


class Seat:
    """One frontend's place in the tally."""

    def __init__(self, tally: Tally, index: int) -> None:
        self.tally = tally
        self.index = index
        self.alone = tally.frontends == 1
        self._awaited: list[tuple[int, int]] = []  # Seats, and how many each had accepted.
        self._patient_until_ns = 0

    def count(self, connections: int) -> None:
        self.tally.open[self.index] = connections

    def note_accepted(self) -> None:
        self.tally.accepted[self.index] += 1

    def vacate(self) -> None:
        self.count(_VACANT)

    def gives_way(self, now_ns: int) -> bool:
        """Whether to leave a waiting connection to another frontend, for the moment."""
        counts, accepted = self.tally.open.tolist(), self.tally.accepted
        fewest = min(counts)
        if counts[self.index] <= fewest + fewest // _SLACK_DIVISOR:
            return False
        awaited = [(seat, accepted[seat]) for seat, count in enumerate(counts) if count == fewest]
        if awaited != self._awaited:  # Otherwise they have taken nothing since we began to wait.
            self._awaited, self._patient_until_ns = awaited, now_ns + PATIENCE_NS
        return now_ns < self._patient_until_ns
