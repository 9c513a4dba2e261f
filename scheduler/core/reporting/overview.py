"""Describes the server and each model version as they stand, for `shoal status` and systemd."""

from collections.abc import Mapping

from msgspec.structs import replace

from shoal.ipc.messages.commands import StatusReply
from shoal.ipc.reports.models import Statistics
from shoal.ipc.reports.overview import (
    HoldReport,
    LoadFailure,
    Overview,
    VersionState,
    VersionStatus,
)
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.clients.heartbeats import Heartbeats
from shoal.scheduler.core.clock_lag import ClockLag
from shoal.scheduler.core.condition import Condition
from shoal.scheduler.core.events import FillInPids
from shoal.scheduler.core.gpus.devices import DeviceHealth
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.pools.pool import WorkerPool, instances_of
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.releases.snapshots import Snapshots
from shoal.scheduler.core.releases.switch import SwitchTrial, switch_of
from shoal.scheduler.core.reporting.agent_check import AgentCheck
from shoal.scheduler.core.reporting.instances import describe_instances
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.timers import Timers


class StatusReporter:
    def __init__(
        self,
        *,
        catalog: CatalogPublisher,
        history: ReleaseHistory,
        snapshots: Snapshots,
        heartbeats: Heartbeats,
        agent: AgentCheck | None,
        lag: ClockLag,
        timers: Timers,
        outbox: Outbox,
        models: Mapping[str, ModelLifecycle],
        devices: DeviceHealth,
    ) -> None:
        self._catalog = catalog
        self._history = history
        self._snapshots = snapshots
        self._heartbeats = heartbeats
        self._agent = agent
        self._lag = lag
        self._timers = timers
        self._outbox = outbox
        self._models = models
        self._devices = devices

    def statistics(self) -> list[Statistics]:
        """The counters of each model version, with times on the machine's monotonic clock."""
        counters = [one for model in self._by_name() for one in model.statistics()]
        if not self._lag.total_ns:
            return counters
        return [
            replace(one, last_request_ns=self._lag.monotonic_ns(one.last_request_ns))
            if one.last_request_ns
            else one
            for one in counters
        ]

    def status(self) -> StatusReply:
        generations = (one for model in self._by_name() for one in model.generations())
        instances = describe_instances(generations)
        self._outbox.do(FillInPids(instances))
        return StatusReply(self.statistics(), instances, self._overview())

    def condition(self) -> Condition:
        condition = Condition(draining="draining" in self._catalog.unready_reasons())
        for name, model in self._models.items():
            if model.loading:
                condition.loading.append(name)
            elif model.behind or (model.required and not model.serving):
                condition.failed.append(name)
            if any(generation.unavailable_reason for generation in model.serving.values()):
                condition.unavailable.append(name)
            elif model.serving:
                condition.ready.append(name)
        devices = self._devices.report().devices
        condition.quarantined = [one.device.uuid for one in devices if one.quarantine]
        return condition

    def _by_name(self) -> list[ModelLifecycle]:
        return [self._models[name] for name in sorted(self._models)]

    def _overview(self) -> Overview:
        models, holds = self._by_name(), self._history.holds()
        unready_reasons = self._catalog.unready_reasons()
        if not self._heartbeats.responsive_share():
            unready_reasons.append("no frontend is responding")
        return Overview(
            self._timers.now_ns,
            unready_reasons,
            self._catalog.frontends,
            self._agent.weight() if self._agent else None,
            [report for model in models for report in _versions(model)],
            [LoadFailure(model.name, *failure) for model in models for failure in model.failures()],
            self._snapshots.reports(),
            [
                HoldReport(model.name, model.release)
                for model in models
                if model.name in holds and model.serving and model.switch is None
            ],
            [rollout.report() for rollout in dict.fromkeys(map(_rollout_of, models)) if rollout],
        )


def traffic_shares(model: ModelLifecycle) -> dict[Generation, float]:
    """Of the requests that name no version. A rollout's generations have their part too."""
    rollout = _rollout_of(model)
    parts = [(model.default_shares(), 1.0)]
    if rollout and rollout.share and model.pending:
        parts = [(parts[0][0], 1 - rollout.share), (model.pending.default_shares(), rollout.share)]
    shares: dict[Generation, float] = {}
    for weights, part in parts:
        for generation, weight in weights.items():
            share = shares.get(generation, 0) + part * weight / sum(weights.values())
            shares[generation] = round(share, 6)
    return shares


def _rollout_of(model: ModelLifecycle) -> SwitchTrial | None:
    switch = switch_of(model)
    return switch.rollout if switch else None


def _versions(model: ModelLifecycle) -> list[VersionStatus]:
    coming = model.coming()
    generations = {one.version: one for one in reversed(model.generations())}
    sources = {version: generation.source for version, generation in generations.items()}
    if coming:
        sources = dict.fromkeys(coming.fingerprints, coming) | sources
    on_trial = model.switch is not None and model.switch.on_trial
    shares = traffic_shares(model)
    reports = []
    for version, source in sorted(sources.items()):
        serving = model.serving.get(version)
        is_coming = coming is not None and version in coming.fingerprints
        if serving is None and is_coming:
            state = VersionState.CANDIDATE if on_trial else VersionState.LOADING
        elif serving is None:
            state = VersionState.UNLOADING
        elif serving.unavailable_reason:
            errors = [one.restarts.device_error for one in instances_of([serving])]
            barred = errors and all(errors)
            state = VersionState.QUARANTINED if barred else VersionState.UNAVAILABLE
        elif is_coming and not on_trial:
            state = VersionState.RELOADING
        elif isinstance(serving, WorkerPool) and serving.asleep:
            state = VersionState.ASLEEP
        else:
            state = VersionState.READY
        reports.append(
            VersionStatus(
                model.name,
                version,
                state,
                source.backend,
                (serving.unavailable_reason if serving else None) or "",
                source.files.release,
                shares.get(generations[version], 0) if version in generations else 0,
                model.demoted.get(version, "") if serving else "",
            )
        )
    return reports
