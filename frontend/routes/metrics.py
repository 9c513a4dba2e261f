"""Prometheus metrics, rendered at each scrape from the scheduler's counters."""

import re
from collections.abc import Callable, Iterator
from typing import Final

from falcon.asgi import Request, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from shoal.frontend.custom_metrics import render_families
from shoal.frontend.link import Link
from shoal.frontend.routes.exchange import Resource
from shoal.ipc.messages import GetStatistics
from shoal.ipc.reports import Statistics

_CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"

_COUNTERS: Final[dict[str, tuple[str, Callable[[Statistics], int]]]] = {
    "request_success": ("Requests that succeeded", lambda s: s.successes.count),
    "count": ("Rows in the requests that succeeded", lambda s: s.rows),
    "exec_count": ("Batches executed", lambda s: s.executions),
    "request_duration_us": ("Time from queueing to reply", lambda s: s.request_ns // 1000),
    "queue_duration_us": ("Time in the queue", lambda s: s.queue_ns // 1000),
    "compute_input_duration_us": ("Time reading inputs", lambda s: s.successes.input_ns // 1000),
    "compute_infer_duration_us": ("Time in the model", lambda s: s.successes.infer_ns // 1000),
    "compute_output_duration_us": ("Time writing outputs", lambda s: s.successes.output_ns // 1000),
}

# Scripts match Triton's text, which has no `_total` and writes whole numbers as integers.
_SUFFIX: Final = re.compile(rb"^(# \w+ nv_\w+)_total ", re.MULTILINE)
_VALUE: Final = re.compile(rb"^(nv_.* )(\S+)$", re.MULTILINE)


class Metrics(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_get(self, request: Request, response: Response) -> None:
        answer = await self._link.ask(GetStatistics(custom_metrics=True))
        response.data = render(answer.statistics) + render_families(answer.metrics)
        response.content_type = _CONTENT_TYPE


def render(statistics: list[Statistics]) -> bytes:
    text = _SUFFIX.sub(rb"\1 ", generate_latest(_Snapshot(statistics)))
    return _VALUE.sub(lambda match: b"%s%d" % (match[1], float(match[2])), text)


class _Snapshot(Collector):
    def __init__(self, statistics: list[Statistics]) -> None:
        self._series = [({"model": s.model, "version": str(s.version)}, s) for s in statistics]

    def collect(self) -> Iterator[Metric]:
        for name, (description, read) in _COUNTERS.items():
            yield self._family(name, description, "counter", read)
        yield self._family(
            "pending_request_count", "Requests waiting", "gauge", lambda s: s.pending
        )
        failures = Metric("nv_inference_request_failure", "Requests that failed", "counter")
        for labels, statistics in self._series:
            for cause, count in statistics.failures.items():
                failures.add_sample(failures.name, {**labels, "reason": cause}, count)
        yield failures

    def _family(
        self, name: str, description: str, kind: str, read: Callable[[Statistics], int]
    ) -> Metric:
        family = Metric(f"nv_inference_{name}", description, kind)
        for labels, statistics in self._series:
            family.add_sample(family.name, labels, read(statistics))
        return family
