"""What a rollout may try, and the routes that take a request through the new releases.

A rollout's *members* are the models that get a new release. Its *entry models* are the members and
every model that uses one. A client's request to an entry model is what the rollout sends one way or
the other.
"""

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
    """Return the members, and the models whose requests may go on to a member."""
    reach = ties.reach
    return members | {name for name in models if reach(name) & members}


def fill_trial_table(
    table: RouteTable, switch: Switch, entry_names: set[str], tables: RouteTables
) -> None:
    """Put into `table` the route that each entry model would have after the switch.

    Raises `ConfigError` if an ensemble does not fit the new release of one of its steps.
    """

    def find(name: str) -> Route | None:
        already_added = tables.differing_routes(table)
        if name in already_added:
            return already_added[name]
        route = switch.route(name)
        if route is None or name not in entry_names:
            return route
        targets, bindings = dict(route.versions), []
        try:
            for version, target in route.versions.items():
                # An ensemble that serves is bound to the old steps, so it needs a second binding.
                ensemble = target.generation
                if isinstance(ensemble, Ensemble) and target.steps:
                    bindings.append(ensemble.bind_steps(find))
                    targets[version] = ensemble.target_with(bindings[-1])
            route = Route(name, targets, route.weights)
            tables.add_route(table, route)
        finally:
            for binding in bindings:
                binding.release()
        return route

    for name in sorted(entry_names):
        find(name)


def check_signature(model: ModelLifecycle, entry_names: set[str]) -> None:
    """Raise `ShoalError` if no request would be valid for both releases of the model.

    If the rollout has other entry models, their requests may still try it, so nothing is raised.
    """
    if model.pending_load is None or entry_names != {model.name}:
        return
    old, new = list(model.default_shares())[-1], list(model.pending_load.default_shares())[-1]
    if not new.spec.takes_requests_for(old.spec):
        raise ShoalError(
            "the new release has other tensors or labels than the old, so its clients cannot be "
            "divided between the two; use `shoal reload`"
        )


def why_not_repeatable(
    name: str, models: Mapping[str, ModelLifecycle], ties: ModelTies
) -> str | None:
    """Return why a shadow rollout must not copy requests to this model, or None if it may."""
    for one in (name, *sorted(ties.reach(name))):
        model = models.get(one)
        source = model.pending_or_serving_source if model else None
        if model is None or source is None:
            continue
        load = model.pending_load
        # Until the new release has loaded, the old one shows what its backend is like.
        generations = load.generations if load and load.loaded else model.serving
        for generation in generations.values():
            if generation.source.backend != source.backend:
                continue
            spec, options = generation.spec, source.options
            if spec.sequences or spec.decoupled:
                return f"model {one!r} has sequences or streams, which cannot be repeated"
            if isinstance(generation, WorkerPool) and not options.allows_retry(spec):
                hint = 'if it has none, give it the parameter shoal.retry: "true"'
                return f"model {one!r} may have side effects, so it is not safe to repeat; {hint}"
    return None
