"""Answers a scrape a page at a time, and keeps the counters that belong to no model."""

from bisect import bisect_left
from typing import Final

from shoal.config.model import ModelSpec
from shoal.config.server.metrics import tag_labels
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import Change, Outcome
from shoal.ipc.reports.scrapes import (
    MetricsPage,
    PageCursor,
    PageSection,
    ReloadCounts,
    ServerMetrics,
    VersionMetrics,
)
from shoal.scheduler.core import latencies
from shoal.scheduler.core.census import describe_instances
from shoal.scheduler.core.clients import Frontend
from shoal.scheduler.core.control import Finish
from shoal.scheduler.core.events import FillInPids
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.gpus.inquest import Witness
from shoal.scheduler.core.instance import Instance
from shoal.scheduler.core.lifecycle import Model
from shoal.scheduler.core.overview import traffic_shares
from shoal.scheduler.core.services import Correspondent, Services

# A page ends once it is about as much work as this many lines of text: half a millisecond or so.
PAGE_LINES: Final = 600
_VERSION_LINES: Final = 90
_INSTANCE_LINES: Final = 6
_SUMMARIES_LINES: Final = 200
_CUSTOM_PAGE_SAMPLES: Final = 200


class Scrapes:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._started_ns = 0
        self._frontend_exits = 0
        self._reloads = ReloadCounts()
        services.agenda.wake(self)

    def advance(self, now_ns: int) -> None:
        """Woken once, to learn when the scheduler started."""
        self._started_ns = now_ns

    def count_exit(self, peer: Correspondent, cpu_ns: int) -> None:
        if isinstance(peer, Witness):
            peer = peer.instance
        if isinstance(peer, Frontend):
            self._frontend_exits += 1
        elif isinstance(peer, Instance):
            peer.tally.ended_cpu_ns += cpu_ns

    def counting_reload(self, finish: Finish) -> Finish:
        def counted(result: list[Outcome] | Failure) -> None:
            if isinstance(result, Failure) or any(one.change is Change.FAILED for one in result):
                self._reloads.failed += 1
            else:
                self._reloads.succeeded += 1
            finish(result)

        return counted

    def page(self, start: PageCursor) -> MetricsPage:
        if start.part is PageSection.MODELS:
            page = self._models(start)
            instances = [one for version in page.versions for one in version.instances]
            self._services.outbox.do(FillInPids(instances))
            return page
        metrics = self._services.metrics
        if start.part is PageSection.SERVER:
            return MetricsPage(
                None if metrics.empty else PageCursor(PageSection.CUSTOM), server=self._server()
            )
        families, rest = metrics.excerpt(start.name, start.position, _CUSTOM_PAGE_SAMPLES)
        return MetricsPage(
            PageCursor(PageSection.CUSTOM, *rest) if rest else None, families=families
        )

    def _models(self, start: PageCursor) -> MetricsPage:
        page, lines = MetricsPage(PageCursor(PageSection.SERVER)), 0
        models = self._services.directory.models
        names = sorted(models)
        for name in names[bisect_left(names, start.name) :]:
            model = models[name]
            resumed = name == start.name and start.position > 0
            shares = traffic_shares(model)
            answering = {one.version: one for one in shares} | model.serving
            for version in sorted(answering):
                if resumed and version < start.position:
                    continue
                if lines >= PAGE_LINES:
                    begun = resumed or name in page.reloads
                    page.following = PageCursor(PageSection.MODELS, name, version if begun else 0)
                    return page
                if not resumed:
                    page.reloads[name] = model.reloads
                report = self._version(model, answering[version], shares.get(answering[version], 0))
                page.versions.append(report)
                lines += _lines(report)
        return page

    def _version(self, model: Model, serving: Generation, share: float) -> VersionMetrics:
        same = [one for one in model.generations() if one.statistics is serving.statistics]
        statistics = serving.statistics
        statistics.pending = sum([one.pending for one in same])
        if statistics.latencies is not None:
            latencies.slide(statistics.latencies, self._services.agenda.now_ns)
        return VersionMetrics(
            statistics,
            tag_labels(serving.source.config),
            not serving.unavailable_reason,
            _queue_limit(serving.spec, self._services.limits.queue_requests),
            sum([one.working for one in serving.instances]),
            sum([not one.retiring for one in serving.instances]),
            describe_instances(same),
            serving.source.files.release,
            share,
            serving.version in model.demoted,
        )

    def _server(self) -> ServerMetrics:
        services = self._services
        return ServerMetrics(
            services.agenda.now_ns - self._started_ns,
            sum([isinstance(peer, Frontend) for peer in services.peers.values()]),
            self._frontend_exits,
            self._reloads,
            services.refusals,
            services.segments.used_bytes,
            services.limits.shm_budget_bytes,
            services.cache.usage(),
            services.devices.report(),
        )


def _lines(report: VersionMetrics) -> int:
    statistics = report.statistics
    lines = _VERSION_LINES + _INSTANCE_LINES * len(report.instances) + len(statistics.batches)
    if (optional := statistics.latencies) is not None:
        lines += len(optional.counts) + _SUMMARIES_LINES * bool(optional.present)
    return lines


def _queue_limit(spec: ModelSpec, default: int) -> int:
    """Levels of priority with a limit each add up. Those without one share the server's."""
    if (batching := spec.batching) is None or spec.sequences is not None:
        return default
    sizes = [policy.max_size for policy in batching.level_policies.values()]
    if others := max(batching.levels, 1) - len(sizes):
        sizes.append(others * batching.policy.max_size)
    return min(sum(sizes) if all(sizes) else max(default, *sizes), 2**63 - 1)
