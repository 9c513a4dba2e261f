"""Whether a new release is clearly worse than the old, by its errors or by its latency."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Final

from msgspec import Struct, field

from shoal.ipc.reports import histograms
from shoal.ipc.reports.rollouts import SideReport
from shoal.scheduler.core.timers import MILLISECOND_NS

MIN_ERRORS: Final = 5  # With fewer errors, a release is never judged worse by them.
# Thresholds for the z-score. The counts are tested ten times a second, so chance alone would soon
# pass the usual threshold of 2.
_CLEARLY_WORSE_Z: Final = 4
_PERHAPS_WORSE_Z: Final = 2
# Each test is a quantile, the number of requests that both releases need for it, and the largest
# difference that is taken for noise.
_LATENCY_TESTS: Final = ((0.5, 10, 10 * MILLISECOND_NS), (0.95, 100, 50 * MILLISECOND_NS))


class ReleaseSample(Struct):
    """Counts the requests that one release has answered. A rollout's observers write to it."""

    requests: int = 0
    errors: int = 0
    # A histogram of the time from a request's arrival to its first response.
    times: list[int] = field(default_factory=histograms.empty)

    @property
    def error_rate(self) -> float:
        return self.errors / self.requests if self.requests else 0

    def observe(self, time_ns: int) -> None:
        self.times[bisect_left(histograms.BOUNDS_NS, time_ns)] += 1

    def report(self) -> SideReport:
        times_ns = [histograms.quantile_ns(self.times, quantile) for quantile in (0.5, 0.95)]
        p50_ms, p95_ms = (None if one is None else round(one / 1e6, 3) for one in times_ns)
        return SideReport(self.requests, self.errors, p50_ms, p95_ms)


def fails_more(new: ReleaseSample, old: ReleaseSample) -> str | None:
    """Return why the new release is clearly worse by its errors, or None if it is not."""
    if new.errors < MIN_ERRORS:
        return None
    if old.requests:
        worse = (
            new.error_rate > 1.5 * old.error_rate + 0.001 and _z_score(new, old) >= _CLEARLY_WORSE_Z
        )
    else:
        worse = new.error_rate > 0.5
    counts = (
        f"{new.errors} of {new.requests} requests, and the old one {old.errors} of {old.requests}"
    )
    return f"the new release failed {counts}" if worse else None


def may_fail_more(new: ReleaseSample, old: ReleaseSample) -> bool:
    """Whether the new release's errors are suspicious enough to wait for more requests."""
    return new.errors > 1 and new.error_rate > 0.01 and _z_score(new, old) >= _PERHAPS_WORSE_Z


def is_slower(
    new: ReleaseSample,
    waiting_ns: Iterable[int],
    old: ReleaseSample,
    factor: float,
    allowance_ns: int,
) -> str | None:
    """Return why the new release is clearly worse by its latency, or None if it is not.

    It may take `factor` times as long as the old one, plus `allowance_ns`. `waiting_ns` has the
    ages of its requests that have no response yet. The ones already over the limit count too,
    because a release that hangs would otherwise show no slow request at all.
    """
    for quantile, min_requests, noise_ns in _LATENCY_TESTS:
        old_ns = histograms.quantile_ns(old.times, quantile)
        if old_ns is None or sum(old.times) < min_requests:
            continue
        limit_ns = factor * old_ns + noise_ns + allowance_ns
        known = ReleaseSample(times=list(new.times))
        for age_ns in waiting_ns:
            if age_ns > limit_ns:
                known.observe(age_ns)
        new_ns = histograms.quantile_ns(known.times, quantile)
        if new_ns is not None and sum(known.times) >= min_requests and new_ns > limit_ns:
            times = f"{new_ns / 1e6:.1f} ms, and the old one's {old_ns / 1e6:.1f} ms"
            return f"the new release's p{quantile * 100:.0f} latency was {times}"
    return None


def _z_score(new: ReleaseSample, old: ReleaseSample) -> float:
    """Return the two-proportion z-score by which the new error rate is above the old."""
    if not (new.requests and old.requests):
        return 0
    pooled = (new.errors + old.errors) / (new.requests + old.requests)
    variance = pooled * (1 - pooled) * (1 / new.requests + 1 / old.requests)
    return float((new.error_rate - old.error_rate) / variance**0.5) if variance else 0
