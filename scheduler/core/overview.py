"""Describes the server and each model version as they stand, for `shoal status`."""

from shoal.ipc.reports.overview import (
    HoldReport,
    LoadFailure,
    Overview,
    VersionState,
    VersionStatus,
)
from shoal.scheduler.core.agent import Agent
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.control import Control
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.lifecycle import Model
from shoal.scheduler.core.pool import Pool
from shoal.scheduler.core.services import Services


def describe_server(
    services: Services, catalog: Catalog, control: Control, agent: Agent | None
) -> Overview:
    models = [model for _, model in sorted(services.directory.models.items())]
    rollouts = dict.fromkeys(model.switch.rollout for model in models if model.switch)
    holds = control.history.holds()
    return Overview(
        services.agenda.now_ns,
        catalog.unready_reasons(),
        catalog.frontends,
        agent.weight() if agent else None,
        [report for model in models for report in _versions(model)],
        [LoadFailure(model.name, *failure) for model in models for failure in model.failures()],
        control.staging.snapshots.reports(),
        [
            HoldReport(model.name, model.release)
            for model in models
            if model.name in holds and model.serving and model.switch is None
        ],
        [rollout.report() for rollout in rollouts if rollout],
    )


def traffic_shares(model: Model) -> dict[Generation, float]:
    """Of the requests that name no version. A rollout's generations have their part too."""
    rollout = model.switch.rollout if model.switch else None
    parts = [(model.default_shares(), 1.0)]
    if rollout and rollout.share and model.pending:
        parts = [(parts[0][0], 1 - rollout.share), (model.pending.default_shares(), rollout.share)]
    shares: dict[Generation, float] = {}
    for weights, part in parts:
        for generation, weight in weights.items():
            share = shares.get(generation, 0) + part * weight / sum(weights.values())
            shares[generation] = round(share, 6)
    return shares


def _versions(model: Model) -> list[VersionStatus]:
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
            barred = serving.instances and all(one.bar for one in serving.instances)
            state = VersionState.QUARANTINED if barred else VersionState.UNAVAILABLE
        elif is_coming and not on_trial:
            state = VersionState.RELOADING
        elif isinstance(serving, Pool) and serving.asleep:
            state = VersionState.ASLEEP
        else:
            state = VersionState.READY
        reports.append(
            VersionStatus(
                model.name,
                version,
                state,
                source.backend,
                serving.unavailable_reason if serving else "",
                source.files.release,
                shares.get(generations[version], 0) if version in generations else 0,
                model.demoted.get(version, "") if serving else "",
            )
        )
    return reports
