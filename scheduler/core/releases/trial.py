"""What a rollout may try, and the routes by which a request tries it."""

from collections.abc import Mapping

from shoal.errors import ShoalError
from shoal.scheduler.core.ensembles.ensemble import Ensemble
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.pools.pool import WorkerPool
from shoal.scheduler.core.releases.switch import Switch
from shoal.scheduler.core.requests.job import RouteTable
from shoal.scheduler.core.routing.route import Route
from shoal.scheduler.core.routing.tables import RouteTables
from shoal.scheduler.core.routing.ties import ModelTies


def entry_models(
    members: set[str], models: Mapping[str, ModelLifecycle], ties: ModelTies
) -> set[str]:
    """The models whose requests may meet one of `members`."""
    reach = ties.reach
    return members | {name for name in models if reach(name) & members}


def fill_trial(table: RouteTable, switch: Switch, entries: set[str], tables: RouteTables) -> None:
    """Add the routes that the switch would bring. Raises `ConfigError` if a step does not fit."""

    def find(name: str) -> Route | None:
        if name in (own := tables.differing_routes(table)):
            return own[name]
        route = switch.route(name)
        if route is None or name not in entries:
            return route
        targets, bindings = dict(route.versions), []
        try:
            for version, target in route.versions.items():
                # An ensemble that serves is bound to the old steps, so it needs a second binding.
                if isinstance(ensemble := target.generation, Ensemble) and target.steps:
                    bindings.append(ensemble.bind_steps(find))
                    targets[version] = ensemble.target_with(bindings[-1])
            route = Route(name, targets, route.weights)
            tables.add_route(table, route)
        finally:
            for binding in bindings:
                binding.release()
        return route

    for name in sorted(entries):
        find(name)


def check_signature(model: ModelLifecycle, entries: set[str]) -> None:
    """Raise `ShoalError` if no request could go to either release."""
    if model.pending is None or entries != {model.name}:
        return
    old, new = list(model.default_shares())[-1], list(model.pending.default_shares())[-1]
    if not new.spec.takes_requests_for(old.spec):
        raise ShoalError(
            "the new release has other tensors or labels than the old, so its clients cannot be "
            "divided between the two; use `shoal reload`"
        )


def why_not_repeatable(
    name: str, models: Mapping[str, ModelLifecycle], ties: ModelTies
) -> str | None:
    """Why a request to this model must not be copied to the new releases, if it must not."""
    for one in (name, *sorted(ties.reach(name))):
        model = models.get(one)
        if model is None or (source := model.placed) is None:
            continue
        loaded = model.pending is not None and model.pending.loaded
        # Until the new release has loaded, the old one shows what its backend is like.
        generations = model.pending.generations if model.pending and loaded else model.serving
        for generation in generations.values():
            if generation.source.backend != source.backend:
                continue
            spec, options = generation.spec, source.options
            if spec.sequences or spec.decoupled:
                return f"model {one!r} has sequences or streams, which cannot be repeated"
            if isinstance(generation, WorkerPool) and not options.allows_retry(spec):
                advice = 'if it has none, give it the parameter shoal.retry: "true"'
                return f"model {one!r} may have side effects, so it is not safe to repeat; {advice}"
    return None
