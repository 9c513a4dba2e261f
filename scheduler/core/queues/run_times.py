"""Learns how long a model's batches take, and predicts the duration of the next.

Batches are of one *kind* if they have about the same number of rows, and about the same bytes in
each row. The prediction for a kind is a mean of its latest durations. For a kind that has not run,
it is a *guess* from the nearest that has.
"""

from collections import deque
from math import log
from typing import Final

_SAMPLES: Final = 8  # How many of the latest durations are kept for each kind.
# A kind that has not run for one to two times this many batches is forgotten. That bounds the
# table, and a kind that was slow once, and has been refused ever since, gets another chance.
_MEMORY_BATCHES: Final = 128
# A guess needs a search of all known kinds. So if more than this many are known, guesses are reused
# for this many batches.
_GUESS_BATCHES: Final = 8
_MAX_GUESSES: Final = 4096

_Kind = tuple[int, int]  # The rows and the bytes in each row, both rounded by `round_size`.


class _Samples:
    """The latest durations of one kind of batch, and the prediction that follows from them."""

    __slots__ = ("estimate_ns", "samples_ns")

    def __init__(self) -> None:
        self.estimate_ns = 0
        self.samples_ns: deque[int] = deque(maxlen=_SAMPLES)

    def add(self, duration_ns: int) -> None:
        """The mean leaves out the slowest, since one pause says little about the next batch."""
        samples = self.samples_ns
        samples.append(duration_ns)
        others = len(samples) - 1
        self.estimate_ns = (sum(samples) - max(samples)) // others if others else duration_ns


class RunTimes:
    """The durations of one generation's batches, by kind."""

    def __init__(self) -> None:
        self._records: dict[_Kind, _Samples] = {}
        # The kinds that have run since old ones were last forgotten.
        self._recent: dict[_Kind, _Samples] = {}
        self._guesses: dict[_Kind, int] = {}
        self._batches = 0

    def learn(self, rows: int, row_bytes: int, duration_ns: int) -> None:
        kind = round_size(rows), round_size(row_bytes)
        record = self._records.get(kind) or _Samples()
        self._records[kind] = self._recent[kind] = record
        record.add(duration_ns)
        self._batches += 1
        if not self._batches % _MEMORY_BATCHES:
            self._records, self._recent = self._recent, {}
        if not self._batches % _GUESS_BATCHES or len(self._records) <= _GUESS_BATCHES:
            self._guesses.clear()

    def predict_ns(self, rows: int, row_bytes: int) -> int:
        """Return the expected duration of such a batch, or 0 if no batch has been timed yet."""
        kind = round_size(rows), round_size(row_bytes)
        if record := self._records.get(kind):
            return record.estimate_ns
        if kind not in self._guesses:
            if len(self._guesses) == _MAX_GUESSES:
                self._guesses.clear()
            self._guesses[kind] = self._guess_ns(*kind)
        return self._guesses[kind]

    def _guess_ns(self, rows: int, row_bytes: int) -> int:
        """Scale the nearest kind's duration down, but never up.

        A guess that was too high would get requests refused, and their real duration would never be
        learned.
        """

        def distance(kind: _Kind) -> float:
            return abs(log(kind[0] / rows)) + abs(log(kind[1] / row_bytes))

        if not self._records:
            return 0
        nearest = min(self._records, key=distance)
        share = min(rows / nearest[0], 1) * min(row_bytes / nearest[1], 1)
        return int(self._records[nearest].estimate_ns * share)


def round_size(size: int) -> int:
    """Round down to four significant bits, so that sizes within about an eighth count as equal."""
    if size < 16:
        return size or 1
    shift = size.bit_length() - 4
    return size >> shift << shift
