"""The histograms and summaries of each model version."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from operator import add, itemgetter
from typing import Final

from shoal.config.sections.metrics import FIRST_RESPONSE
from shoal.config.server.metrics import MetricsConfig
from shoal.frontend.metrics.text import Exposition, LabelValues, MetricSpec, number_text
from shoal.ipc.reports.histograms import BOUNDS_NS, quantile_ns
from shoal.ipc.reports.models import Latencies, Statistics, SummaryKind

# Prometheus stores a series for each bucket, so only these of the scheduler's bounds are shown.
_SHOWN_NS: Final = (
    *(step * 10**power for power in range(3, 8) for step in (100, 250, 500)),
    *(seconds * 10**9 for seconds in (10, 30, 60)),
)
_TIME_LABELS: Final = (*(number_text(bound_ns / 1e9) for bound_ns in _SHOWN_NS), "+Inf")
_pick_shown: Final = itemgetter(*map(BOUNDS_NS.index, _SHOWN_NS), len(BOUNDS_NS))
_BOUNDS_ROWS: Final = tuple(2**power for power in range(11))
_ROW_LABELS: Final = (*map(str, _BOUNDS_ROWS), "+Inf")

_REQUEST: Final = MetricSpec(
    "shoal_request_duration_seconds", "histogram", "Time from queueing to reply, of successes"
)
_QUEUE: Final = MetricSpec("shoal_queue_duration_seconds", "histogram", "Time in the queue")
_BATCH: Final = MetricSpec("shoal_batch_size", "histogram", "Rows in each batch")
_FIRST: Final = MetricSpec(FIRST_RESPONSE, "histogram", "Time from queueing to the first response")

# Each summary's name and description, and how to read its count and its sum in nanoseconds.
_SUMMARIES: Final[dict[SummaryKind, tuple[str, str, Callable[[Statistics], tuple[int, int]]]]] = {
    SummaryKind.REQUEST: (
        "nv_inference_request_summary_us",
        "Time from queueing to reply",
        lambda s: (s.succeeded, s.request_ns),
    ),
    SummaryKind.QUEUE: (
        "nv_inference_queue_summary_us",
        "Time in the queue",
        lambda s: (s.successes.count, s.queue_ns),
    ),
    SummaryKind.INPUT: (
        "nv_inference_compute_input_summary_us",
        "Time reading inputs",
        lambda s: (s.successes.count, s.successes.input_ns),
    ),
    SummaryKind.INFER: (
        "nv_inference_compute_infer_summary_us",
        "Time in the model",
        lambda s: (s.successes.count, s.successes.infer_ns),
    ),
    SummaryKind.OUTPUT: (
        "nv_inference_compute_output_summary_us",
        "Time writing outputs",
        lambda s: (s.successes.count, s.successes.output_ns),
    ),
    SummaryKind.CACHE_HIT: (
        "nv_cache_hit_summary_per_model",
        "Microseconds hashing hits",
        lambda s: (s.cache_hits, s.cache_hit_ns),
    ),
    SummaryKind.CACHE_MISS: (
        "nv_cache_miss_summary_per_model",
        "Microseconds hashing misses",
        lambda s: (s.cache_misses, s.cache_miss_ns),
    ),
}


def add_distributions(
    exposition: Exposition, labels: LabelValues, statistics: Statistics, config: MetricsConfig
) -> None:
    for metric, counts, total_ns in (
        (_REQUEST, statistics.request_times, statistics.request_ns),
        (_QUEUE, statistics.queue_times, statistics.queue_ns),
    ):
        cumulative = list(_pick_shown(list(accumulate(counts))))
        exposition.add_histogram(metric, labels, _TIME_LABELS, cumulative, total_ns / 1e9)
    counts, total_rows = [0] * len(_ROW_LABELS), 0
    for rows, times in statistics.batches.items():
        counts[bisect_left(_BOUNDS_ROWS, rows)] += times.count
        total_rows += rows * times.count
    exposition.add_histogram(_BATCH, labels, _ROW_LABELS, list(accumulate(counts)), total_rows)
    if (latencies := statistics.latencies) is None:
        return
    if latencies.counts:
        bounds = map(number_text, (*latencies.bounds_ms, math.inf))
        cumulative, total_ms = list(accumulate(latencies.counts)), latencies.first_response_ns / 1e6
        exposition.add_histogram(_FIRST, labels, bounds, cumulative, total_ms)
    if latencies.present:
        for summary, (name, description, read) in _SUMMARIES.items():
            if latencies.cached or summary not in (SummaryKind.CACHE_HIT, SummaryKind.CACHE_MISS):
                count, total_ns = read(statistics)
                quantiles = _quantiles_us(latencies, summary, config.summary_quantiles)
                metric = MetricSpec(name, "summary", description)
                exposition.add_summary(metric, labels, quantiles, count, total_ns // 1000)


def _quantiles_us(
    latencies: Latencies, summary: SummaryKind, quantiles: tuple[float, ...]
) -> dict[float, float]:
    """Estimate each quantile over the last two windows of time. NaN if both are empty."""
    counts = list(map(add, latencies.previous[summary], latencies.present[summary]))
    if not any(counts):
        return dict.fromkeys(quantiles, math.nan)
    return {one: round((quantile_ns(counts, one) or 0) / 1000) for one in quantiles}
