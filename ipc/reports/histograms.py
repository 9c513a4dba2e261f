"""Histograms of durations, kept as plain lists of counts over one fixed set of buckets.

The scheduler records a duration with `counts[bisect_left(BOUNDS_NS, duration_ns)] += 1`, which is
cheap enough to do for every request.
"""

from collections.abc import Sequence
from typing import Final

_STEPS: Final = (100, 125, 150, 200, 250, 300, 400, 500, 600, 800)
# The buckets' inclusive upper bounds: ten to a decade, from 10 µs to 800 s. A histogram has one
# more bucket, for everything longer.
BOUNDS_NS: Final[tuple[int, ...]] = tuple(
    step * 10**power for power in range(2, 10) for step in _STEPS
)


def empty() -> list[int]:
    return [0] * (len(BOUNDS_NS) + 1)


def since(earlier: Sequence[int], later: Sequence[int]) -> list[int]:
    """Return what was counted between two copies of a histogram, or `later` if it was reset."""
    counts = [after - before for before, after in zip(earlier, later, strict=True)]
    return counts if min(counts) >= 0 else list(later)


def quantile_ns(counts: Sequence[int], quantile: float) -> float | None:
    """Estimate a quantile by interpolating within its bucket. None if the histogram is empty."""
    rank = quantile * sum(counts)
    for index, count in enumerate(counts):
        if count and rank <= count:
            if index == len(BOUNDS_NS):
                return BOUNDS_NS[-1]
            lower_ns = BOUNDS_NS[index - 1] if index else 0
            return lower_ns + (BOUNDS_NS[index] - lower_ns) * rank / count
        rank -= count
    return None
