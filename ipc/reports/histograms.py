"""Histograms of times as plain lists of counts, which cost one bisection for each observation."""

from collections.abc import Sequence
from typing import Final

_STEPS: Final = (100, 125, 150, 200, 250, 300, 400, 500, 600, 800)
# Upper bounds, inclusive: ten to a decade, from 10 µs to 800 s. One more bucket takes the rest.
BOUNDS_NS: Final[tuple[int, ...]] = tuple(
    step * 10**power for power in range(2, 10) for step in _STEPS
)


def empty() -> list[int]:
    return [0] * (len(BOUNDS_NS) + 1)


def since(earlier: Sequence[int], later: Sequence[int]) -> list[int]:
    """What was observed between two snapshots. If the counts began again, all of the later one."""
    counts = [after - before for before, after in zip(earlier, later, strict=True)]
    return counts if min(counts) >= 0 else list(later)


def quantile_ns(counts: Sequence[int], quantile: float) -> float | None:
    """An estimate, by interpolation within a bucket. None if nothing was observed."""
    rank = quantile * sum(counts)
    for index, count in enumerate(counts):
        if count and rank <= count:
            if index == len(BOUNDS_NS):
                return BOUNDS_NS[-1]
            lower_ns = BOUNDS_NS[index - 1] if index else 0
            return lower_ns + (BOUNDS_NS[index] - lower_ns) * rank / count
        rank -= count
    return None
