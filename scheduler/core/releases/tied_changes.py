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
from shoal.scheduler.core.models.orders import ChangeOrder, Found, release_of
from shoal.scheduler.core.releases.history import ReleaseHistory
from shoal.scheduler.core.routing.ties import ModelTies


class TiedChanges:
    def __init__(
        self, history: ReleaseHistory, models: Mapping[str, ModelLifecycle], ties: ModelTies
    ) -> None:
        self._models = models
        self._ties = ties
        self._history = history

    def to_scan(self, names: Collection[str], found: Iterable[Found] = ()) -> list[str]:
        """The serving models that are connected to these, also by ties that `found` would add."""
        serving = [name for name, model in self._models.items() if model.serving]
        groups = self._ties.groups(dict.fromkeys([*names, *serving]), _sources(found), ())
        connected = (group for group in groups if not set(group).isdisjoint(names))
        return [name for group in connected for name in group if name not in names]

    def unscanned(self, names: Collection[str], scan: Scan, result: Scanned) -> list[str]:
        """The models that only the new files are tied to, so that the scan did not read them."""
        scanned = {*scan.names, *(one.name for one in result.models)}
        return [name for name in self.to_scan(names, result.models) if name not in scanned]

    def divide(self, names: Iterable[str], result: Scanned) -> tuple[list[str], list[str]]:
        """The named models with their steps, and the others that may have changed."""
        named = _with_steps(names, result.models)
        listed = set(result.listing)
        suspects = [
            one.name
            for one in result.models
            if one.name not in named and one.name in listed and self._is_update(one.name, one)
        ]
        others = _with_steps(suspects, result.models) - named
        scanned = [one.name for one in result.models]
        return [one for one in scanned if one in named], [one for one in scanned if one in others]

    def needed(self, named: Collection[str], orders: list[ChangeOrder]) -> list[ChangeOrder]:
        """Once the releases are known: the orders that must be carried out. The rest are ended."""
        found = [order.source for order in orders if order.source]
        changed = [
            order.name
            for order in orders
            if self._is_update(order.name, order.source)
            or (order.name in named and not self._models[order.name].serving)
        ]
        groups = self._ties.groups(changed, _sources(found), self._history.held_together(changed))
        taken = [name for group in groups if not set(group).isdisjoint(named) for name in group]
        kept = _with_steps([*named, *taken], found)
        for order in orders:
            if order.name not in kept:
                order.report(self._models[order.name].outcome(Change.UNCHANGED))
        return [order for order in orders if order.name in kept]

    def _is_update(self, name: str, found: Found | None) -> bool:
        """A draft has no release yet, so it may be one."""
        model = self._models.get(name)
        if model is None or not model.serving:
            return False
        is_draft = isinstance(found, ModelSource) and found.draft
        return is_draft or release_of(found) != model.release or model.switch is not None


def _sources(found: Iterable[Found]) -> list[ModelSource]:
    return [one for one in found if isinstance(one, ModelSource)]


def _with_steps(names: Iterable[str], found: Iterable[Found]) -> set[str]:
    steps = {source.name: source.uses for source in _sources(found)}
    reached: set[str] = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += steps.get(name, ())
    return reached
