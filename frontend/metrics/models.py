"""The counters and gauges of each model version."""

from collections.abc import Callable
from typing import Final

from shoal.config.server.metrics import MetricsConfig
from shoal.frontend.metrics.distributions import add_distributions
from shoal.frontend.metrics.text import Exposition, MetricSpec
from shoal.ipc.reports.models import MODEL_REFUSALS, Statistics
from shoal.ipc.reports.scrapes import ReloadCounts, VersionMetrics

# By the end of each counter's name: its description, and how to read its value.
_Readings = dict[str, tuple[str, Callable[[Statistics], int]]]


def _counters(prefix: str, readings: _Readings) -> dict[MetricSpec, Callable[[Statistics], int]]:
    return {
        MetricSpec(f"{prefix}_{name}", "counter", description): read
        for name, (description, read) in readings.items()
    }


_COUNTS: Final[_Readings] = {
    "request_success": ("Requests that succeeded", lambda s: s.succeeded),
    "count": ("Rows in the requests that succeeded", lambda s: s.rows),
    "exec_count": ("Batches executed", lambda s: s.executions),
}
_DURATIONS: Final[_Readings] = {
    "request_duration_us": ("Time from queueing to reply", lambda s: s.request_ns // 1000),
    "queue_duration_us": ("Time in the queue", lambda s: s.queue_ns // 1000),
    "compute_input_duration_us": ("Time reading inputs", lambda s: s.successes.input_ns // 1000),
    "compute_infer_duration_us": ("Time in the model", lambda s: s.successes.infer_ns // 1000),
    "compute_output_duration_us": ("Time writing outputs", lambda s: s.successes.output_ns // 1000),
}
_CACHE: Final[_Readings] = {
    "num_hits_per_model": ("Requests answered from the cache", lambda s: s.cache_hits),
    "num_misses_per_model": ("Requests not found in the cache", lambda s: s.cache_misses),
    "hit_duration_per_model": ("Microseconds hashing hits", lambda s: s.cache_hit_ns // 1000),
    "miss_duration_per_model": ("Microseconds hashing misses", lambda s: s.cache_miss_ns // 1000),
}
_BATCHING: Final[_Readings] = {
    "given_positions_total": ("Length of rows before padding", lambda s: s.given_positions),
    "padding_positions_total": ("Length added by padding", lambda s: s.padding_positions),
    "kept_apart_total": ("Requests left out of a batch for their shape", lambda s: s.kept_apart),
}
# As in Triton, `--metrics-config counter_latencies=false` removes the cache's counts too.
_WITH_LATENCIES: Final = (
    _counters("nv_inference", _COUNTS | _DURATIONS)
    | _counters("nv_cache", _CACHE)
    | _counters("shoal_batching", _BATCHING)
)
_WITHOUT_LATENCIES: Final = _counters("nv_inference", _COUNTS) | _counters(
    "shoal_batching", _BATCHING
)

_PENDING: Final = MetricSpec("nv_inference_pending_request_count", "gauge", "Requests waiting")
_FAILURES: Final = MetricSpec("nv_inference_request_failure", "counter", "Requests that failed")
_LOAD: Final = MetricSpec("nv_model_load_duration_secs", "gauge", "Time that its last load took")
_REFUSALS: Final = MetricSpec("shoal_refusals_total", "counter", "Requests refused, by cause")
_QUEUE_LIMIT: Final = MetricSpec(
    "shoal_queue_limit_requests", "gauge", "How many requests may wait"
)
_READY: Final = MetricSpec("shoal_model_ready", "gauge", "1 while it can serve")
_WORKING: Final = MetricSpec("shoal_instances_working", "gauge", "Instances that can take a batch")
_WANTED: Final = MetricSpec("shoal_instances_wanted", "gauge", "Instances that it should have")
_RESTARTS: Final = MetricSpec(
    "shoal_worker_restarts_total", "counter", "Workers that replaced another"
)
_RELEASE: Final = MetricSpec(
    "shoal_model_release_info", "gauge", "1, with the release that it runs"
)
_SHARE: Final = MetricSpec("shoal_traffic_share", "gauge", "Of the requests that name no version")
_DEMOTED: Final = MetricSpec("shoal_canary_demoted", "gauge", "1 if it lost its share for failing")
_RELOADS: Final = MetricSpec(
    "shoal_model_reloads_total", "counter", "Attempts to change a model that was serving"
)


def add_version(exposition: Exposition, report: VersionMetrics, config: MetricsConfig) -> None:
    statistics, add = report.statistics, exposition.add
    labels = dict(report.tags) | {"model": statistics.model, "version": str(statistics.version)}
    counters = _WITH_LATENCIES if config.counter_latencies else _WITHOUT_LATENCIES
    for metric, read in counters.items():
        add(metric, labels, read(statistics))
    add(_PENDING, labels, statistics.pending)
    for reason, count in statistics.failures.items():
        add(_FAILURES, labels | {"reason": reason}, count)
    add(_LOAD, labels, statistics.load_ns / 1e9)
    for cause in MODEL_REFUSALS:
        add(_REFUSALS, labels | {"cause": cause}, statistics.refusals.get(cause, 0))
    add(_QUEUE_LIMIT, labels, report.queue_limit)
    add(_READY, labels, int(report.ready))
    add(_WORKING, labels, report.working_instances)
    add(_WANTED, labels, report.wanted_instances)
    add(_RESTARTS, labels, statistics.restarts)
    add(_RELEASE, labels | {"release": report.release}, 1)
    add(_SHARE, labels, report.share)
    add(_DEMOTED, labels, int(report.demoted))
    add_distributions(exposition, labels, statistics, config)


def add_reloads(exposition: Exposition, model: str, reloads: ReloadCounts) -> None:
    exposition.add(_RELOADS, {"model": model, "outcome": "succeeded"}, reloads.succeeded)
    exposition.add(_RELOADS, {"model": model, "outcome": "failed"}, reloads.failed)
