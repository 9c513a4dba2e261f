"""How soon a lost worker is replaced, and when its instance is given up for a while.

A worker that cannot load, or dies with nothing to do, points at the model, and a few such
*faults* set the instance aside. One that dies in a batch may only have met a bad request. If that
could make the model unready, one client's retries would drain a fleet, so such losses only slow
the restarts down.
"""

from typing import Final

from shoal.scheduler.core.agenda import MILLISECOND_NS, SECOND_NS

MAX_FAULTS: Final = 4
STABLE_NS: Final = 60 * SECOND_NS  # A worker that lived this long wipes the record.

_FIRST_DELAY_NS: Final = 100 * MILLISECOND_NS
_MAX_DELAY_NS: Final = SECOND_NS
_FIRST_BENCH_NS: Final = 5 * SECOND_NS
_MAX_BENCH_NS: Final = 60 * SECOND_NS


class CrashRecord:
    """The losses of one instance since it last got through a batch."""

    def __init__(self) -> None:
        self.losses = 0
        self.benched = False
        self._faults = 0
        self._benchings = 0

    def survived(self) -> None:
        self.losses = self._faults = self._benchings = 0

    def lost(self, lived_ns: int, in_batch: bool) -> int:
        """Note a loss, and return how long to wait before starting the replacement."""
        if lived_ns >= STABLE_NS:
            self.losses = self._faults = self._benchings = 0
        self.losses += 1
        self._faults = 0 if in_batch else self._faults + 1  # To take a batch, it must have loaded.
        self.benched = self._faults >= MAX_FAULTS
        if self.benched:
            self._benchings += 1
            return _doubled(_FIRST_BENCH_NS, self._benchings - 1, _MAX_BENCH_NS)
        # One bad request costs two workers, its batch's and its own, so neither waits.
        free_losses = 2 if in_batch else 1
        if self.losses <= free_losses:
            return 0
        return _doubled(_FIRST_DELAY_NS, self.losses - free_losses - 1, _MAX_DELAY_NS)


def _doubled(first_ns: int, times: int, most_ns: int) -> int:
    return min(first_ns << min(times, 16), most_ns)
