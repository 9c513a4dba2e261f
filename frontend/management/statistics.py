"""Triton's statistics extension: the scheduler's counters, in the shape that Triton gives them."""

import time
from typing import Final

from shoal.errors import ShoalError
from shoal.frontend.scheduler_client.catalog import FrontendCatalog
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.ipc.messages.commands import GetStatistics
from shoal.ipc.reports import models

_EPOCH_OFFSET_NS: Final = time.time_ns() - time.monotonic_ns()


def resolve_version(catalog: FrontendCatalog, model: str, version: str) -> str:
    """Return the version without leading zeros, or raise if the model or version is not served.

    An empty `model` or `version` means all of them, and gives an empty version.
    """
    if not model:
        return ""
    try:
        target = catalog.find(model, version)
    except ShoalError as error:  # Triton reports an unknown model as an invalid argument here.
        raise ShoalError(error.message) from None
    return version and str(target.version)


async def read_statistics(link: SchedulerLink, model: str, version: str) -> list[dict[str, object]]:
    """An empty `model` or `version` means all."""
    return [
        _render(one)
        for one in (await link.ask(GetStatistics())).statistics
        if model in ("", one.model) and version in ("", str(one.version))
    ]


def _render(statistics: models.Statistics) -> dict[str, object]:
    successes = statistics.succeeded
    last_ns = statistics.last_request_ns
    return {
        "name": statistics.model,
        "version": str(statistics.version),
        "last_inference": last_ns and (last_ns + _EPOCH_OFFSET_NS) // 10**6,
        "inference_count": statistics.rows,
        "execution_count": statistics.executions,
        "inference_stats": {
            "success": _duration(successes, statistics.request_ns),
            "fail": _duration(sum(statistics.failures.values()), statistics.failure_ns),
            "queue": _duration(successes, statistics.queue_ns),
            **_compute(statistics.successes),
            "cache_hit": _duration(statistics.cache_hits, statistics.cache_hit_ns),
            "cache_miss": _duration(statistics.cache_misses, statistics.cache_miss_ns),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": rows, **_compute(statistics.batches[rows])}
            for rows in sorted(statistics.batches)
        ],
        "memory_usage": [],
    }


def _compute(times: models.ComputeTimes) -> dict[str, object]:
    return {
        "compute_input": _duration(times.count, times.input_ns),
        "compute_infer": _duration(times.count, times.infer_ns),
        "compute_output": _duration(times.count, times.output_ns),
    }


def _duration(count: int, total_ns: int) -> dict[str, int]:
    return {"count": count, "ns": total_ns}
