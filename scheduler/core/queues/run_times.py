"""How long a model's batches take, by their number of rows and the size of a row."""

from collections import deque
from math import log
from typing import Final

_SAMPLES: Final = 8  # For each kind of batch.
# A kind that has not run for one to two times this many batches is forgotten. That bounds the
# table, and a kind that was slow once, and has been refused ever since, gets another chance.
_MEMORY_BATCHES: Final = 128
_GUESS_BATCHES: Final = 8  # For how many a guess is kept, once more kinds than this are known.
_MAX_GUESSES: Final = 4096

_Kind = tuple[int, int]


class _Samples:
    __slots__ = ("estimate_ns", "samples_ns")

    def __init__(self) -> None:
        self.estimate_ns = 0
        self.samples_ns: deque[int] = deque(maxlen=_SAMPLES)

    def add(self, duration_ns: int) -> None:
        """The slowest is left out: a first batch, or a pause, says little about the next."""
        samples = self.samples_ns
        samples.append(duration_ns)
        others = len(samples) - 1
        self.estimate_ns = (sum(samples) - max(samples)) // others if others else duration_ns


class RunTimes:
    def __init__(self) -> None:
        self._records: dict[_Kind, _Samples] = {}
        self._recent: dict[_Kind, _Samples] = {}
        self._guesses: dict[_Kind, int] = {}
        self._batches = 0

    def learn(self, rows: int, row_bytes: int, duration_ns: int) -> None:
        kind = grade(rows), grade(row_bytes)
        record = self._records.get(kind) or _Samples()
        self._records[kind] = self._recent[kind] = record
        record.add(duration_ns)
        self._batches += 1
        if not self._batches % _MEMORY_BATCHES:
            self._records, self._recent = self._recent, {}
        if not self._batches % _GUESS_BATCHES or len(self._records) <= _GUESS_BATCHES:
            self._guesses.clear()

    def predict_ns(self, rows: int, row_bytes: int) -> int:
        kind = grade(rows), grade(row_bytes)
        if record := self._records.get(kind):
            return record.estimate_ns
        if kind not in self._guesses:
            if len(self._guesses) == _MAX_GUESSES:
                self._guesses.clear()
            self._guesses[kind] = self._guess_ns(*kind)
        return self._guesses[kind]

    def _guess_ns(self, rows: int, row_bytes: int) -> int:
        """The nearest kind's time, scaled down but never up: ignorance must refuse nothing."""

        def distance(kind: _Kind) -> float:
            return abs(log(kind[0] / rows)) + abs(log(kind[1] / row_bytes))

        if not self._records:
            return 0
        nearest = min(self._records, key=distance)
        share = min(rows / nearest[0], 1) * min(row_bytes / nearest[1], 1)
        return int(self._records[nearest].estimate_ns * share)


def grade(size: int) -> int:
    """Round down to four significant bits, so that sizes within an eighth count as one."""
    if size < 16:
        return size or 1
    shift = size.bit_length() - 4
    return size >> shift << shift
