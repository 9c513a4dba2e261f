"""Keeps the counts behind Triton's optional latency metrics, which `--metrics-config` turns on.

There is a histogram of the time to each request's first response, and there are summaries of the
parts of a request's time. A summary's quantiles should reflect recent requests only, so its counts
are kept in two windows of time: the present one, and the one before.
"""

from bisect import bisect_left
from typing import Final

from shoal.config.model import Config
from shoal.config.sections.metrics import first_response_bounds_ms
from shoal.config.server.metrics import MetricsConfig
from shoal.ipc.reports import histograms
from shoal.ipc.reports.models import Latencies, Statistics, SummaryKind
from shoal.scheduler.core.timers import MILLISECOND_NS, SECOND_NS

WINDOW_NS: Final = 30 * SECOND_NS


def configure(statistics: Statistics, wanted: MetricsConfig, config: Config, cached: bool) -> None:
    """Prepare a version's counts at each load. The histogram is reset only by new buckets."""
    if not (wanted.histogram_latencies or wanted.summary_latencies):
        return
    if (latencies := statistics.latencies) is None:
        latencies = statistics.latencies = Latencies()
        if wanted.summary_latencies:
            latencies.present, latencies.previous = _empty_window(), _empty_window()
    latencies.cached = cached
    bounds_ms = first_response_bounds_ms(config)
    if wanted.histogram_latencies and (bounds_ms != latencies.bounds_ms or not latencies.counts):
        latencies.bounds_ms = bounds_ms
        latencies.counts = [0] * (len(bounds_ms) + 1)
        latencies.first_response_ns = 0


def observe_first_response(latencies: Latencies, duration_ns: int) -> None:
    if latencies.counts:
        latencies.counts[bisect_left(latencies.bounds_ms, duration_ns / MILLISECOND_NS)] += 1
        latencies.first_response_ns += duration_ns


def observe(latencies: Latencies, now_ns: int, *durations: tuple[SummaryKind, int]) -> None:
    """Add each duration to its summary, if summaries are turned on."""
    if latencies.present:
        slide(latencies, now_ns)
        for summary, duration_ns in durations:
            latencies.present[summary][bisect_left(histograms.BOUNDS_NS, duration_ns)] += 1


def slide(latencies: Latencies, now_ns: int) -> None:
    """Start a new window if the present one has ended. Call before reading or adding counts."""
    window = now_ns // WINDOW_NS
    if latencies.present and window != latencies.window:
        adjacent = window == latencies.window + 1
        latencies.previous = latencies.present if adjacent else _empty_window()
        latencies.present, latencies.window = _empty_window(), window


def _empty_window() -> list[list[int]]:
    return [histograms.empty() for _ in SummaryKind]
