"""Keeps a reload or a load that names some models from splitting a change to tied ones.

If a named model changes, so does every serving model that is tied to it and has new files too.
Otherwise one request could meet the new release of one and the old release of the other. The tied
models are scanned with the named ones, and those that turn out not to be needed are left alone.
"""

from collections.abc import Collection, Iterable, Mapping

from shoal.config.model import ModelSource
from shoal.ipc.reports.models import Change
from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.models.orders import ChangeOrder, ScannedModel, release_of
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.routing.ties import ModelTies


class TiedChanges:
    """Tells a command that names some models which others it must scan and change.

    A command uses its methods in turn: `to_scan` before the scan, `unscanned` and `named_and_tied`
    after it, and `drop_unneeded` once the snapshots have been taken.
    """

    def __init__(
        self, history: ReleaseHistory, models: Mapping[str, ModelLifecycle], ties: ModelTies
    ) -> None:
        self._models = models
        self._ties = ties
        self._history = history

    def to_scan(self, names: Collection[str], found: Iterable[ScannedModel] = ()) -> list[str]:
        """Return the serving models that are connected to these, also by the ties of `found`."""
        serving = [name for name, model in self._models.items() if model.serving]
        groups = self._ties.groups(dict.fromkeys([*names, *serving]), _sources(found), ())
        connected = (group for group in groups if not set(group).isdisjoint(names))
        return [name for group in connected for name in group if name not in names]

    def unscanned(self, names: Collection[str], scan: Scan, result: Scanned) -> list[str]:
        """Return the models that the scan did not read, because only the new files tie them in."""
        scanned = {*scan.names, *(one.name for one in result.models)}
        return [name for name in self.to_scan(names, result.models) if name not in scanned]

    def named_and_tied(self, names: Iterable[str], result: Scanned) -> tuple[list[str], list[str]]:
        """Return the named models with their steps, and the other models that may have changed."""
        named = _with_steps(names, result.models)
        listed = set(result.listing)
        may_have_changed = [
            one.name
            for one in result.models
            if one.name not in named and one.name in listed and self._may_be_update(one.name, one)
        ]
        others = _with_steps(may_have_changed, result.models) - named
        scanned = [one.name for one in result.models]
        return [one for one in scanned if one in named], [one for one in scanned if one in others]

    def drop_unneeded(self, named: Collection[str], orders: list[ChangeOrder]) -> list[ChangeOrder]:
        """Return the orders of the named models, and of changed models that are tied to them.

        Every other order is answered as unchanged.
        """
        found = [order.desired_source for order in orders if order.desired_source]
        changed = [
            order.name
            for order in orders
            if self._may_be_update(order.name, order.desired_source)
            or (order.name in named and not self._models[order.name].serving)
        ]
        groups = self._ties.groups(changed, _sources(found), self._history.rollback_groups(changed))
        tied_to_named = [
            name for group in groups if not set(group).isdisjoint(named) for name in group
        ]
        kept = _with_steps([*named, *tied_to_named], found)
        for order in orders:
            if order.name not in kept:
                order.report(self._models[order.name].outcome(Change.UNCHANGED))
        return [order for order in orders if order.name in kept]

    def _may_be_update(self, name: str, found: ScannedModel | None) -> bool:
        """Whether these files may replace a serving release. A draft has no hash yet, so it may."""
        model = self._models.get(name)
        if model is None or not model.serving:
            return False
        is_draft = isinstance(found, ModelSource) and found.draft
        return is_draft or release_of(found) != model.release or model.switch is not None


def _sources(found: Iterable[ScannedModel]) -> list[ModelSource]:
    return [one for one in found if isinstance(one, ModelSource)]


def _with_steps(names: Iterable[str], found: Iterable[ScannedModel]) -> set[str]:
    """Return these models, their steps if they are ensembles, the steps of those, and so on."""
    steps = {source.name: source.uses for source in _sources(found)}
    reached: set[str] = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += steps.get(name, ())
    return reached
