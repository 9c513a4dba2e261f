"""Which models use which: as the steps of an ensemble, or by calls from their code.

Models that one request may meet are *tied*, and a reload switches them together.

A configuration does not say what a model's code will call. So a model is taken to call the models
that its code mentions by name, and any other that it has ever been seen to call.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from shoal.config.model import ModelSource


class ModelTies:
    """The graph of which model uses which."""

    def __init__(self) -> None:
        self.calls: dict[str, set[str]] = {}  # For each model, those that it has been seen to call.
        self._on_new_callee: Callable[[str], None] = lambda caller: None
        self.changes = 0  # Counts changes to the graph, so that a rollout can notice them.
        self._sources: dict[str, list[ModelSource]] = {}  # What each model has declared.
        self._reach: dict[str, frozenset[str]] = {}  # Caches the results of `reach`.

    def report_new_callers_to(self, callback: Callable[[str], None]) -> None:
        """Call `callback` with a model's name whenever that model calls one that it had not."""
        self._on_new_callee = callback

    def restore_calls(self, caller: str, callees: Iterable[str]) -> None:
        """Take the calls that an earlier scheduler saw and stored."""
        self.calls[caller] = set(callees)

    def declare(self, name: str, sources: list[ModelSource]) -> None:
        """Record all the sources that a model serves or is loading. An empty list forgets them."""
        if sources != self._sources.get(name, []):
            self._changed()
            self._sources[name] = sources
            if not sources:
                del self._sources[name]

    def note_call(self, caller: str, callee: str) -> None:
        if callee in self._sources and callee not in self.calls.get(caller, ()):
            self.calls.setdefault(caller, set()).add(callee)
            self._changed()
            self._on_new_callee(caller)

    def reach(self, name: str) -> frozenset[str]:
        """The models that a request to this one may go on to, directly or through others."""
        if name not in self._reach:
            self._reach[name] = self._walk(name, self._sources)
        return self._reach[name]

    def may_call(self, name: str) -> bool:
        """Whether the code of a model may make a call on behalf of a request to this one."""
        return any(
            one in self.calls or any(s.mentions is not None for s in self._sources.get(one, ()))
            for one in (name, *self.reach(name))
        )

    def tied_to(self, name: str) -> set[str]:
        """The models that one request may meet together with this one, and itself."""
        tied = {name}
        for entry in self._sources:
            if entry == name or name in self.reach(entry):
                tied |= {entry, *self.reach(entry)}
        return tied

    def connected_to(self, names: Collection[str]) -> set[str]:
        """These models, and all that are tied to them directly or through a chain of ties."""
        groups = self.groups(self._sources, (), ())
        return set(names).union(*(group for group in groups if not set(group).isdisjoint(names)))

    def groups(
        self, names: Collection[str], coming: Iterable[ModelSource], together: Iterable[list[str]]
    ) -> list[list[str]]:
        """Divide `names` so that any two that one request may meet are in one group.

        `coming` has the sources that are about to be loaded. Each list of `together` is kept in one
        group too. Two ensembles stay apart if they only share a step that is not in `names`.
        """
        sources = self._sources_with(coming)
        group_of = {name: {name} for name in names}
        for tied in (*together, *([entry, *self._walk(entry, sources)] for entry in sources)):
            met = [one for one in tied if one in group_of]
            if len(met) > 1:
                merged = set().union(*(group_of[one] for one in met))
                group_of |= dict.fromkeys(merged, merged)
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(min(group_of[name]), []).append(name)
        return list(groups.values())

    def used_by(self, names: Iterable[str], coming: Iterable[ModelSource] = ()) -> set[str]:
        """The models that any of `names` uses, directly or not, once `coming` has loaded too."""
        sources = self._sources_with(coming)
        return set().union(*(self._walk(name, sources) - {name} for name in names))

    def _changed(self) -> None:
        self.changes += 1
        self._reach.clear()

    def _sources_with(self, coming: Iterable[ModelSource]) -> dict[str, list[ModelSource]]:
        return self._sources | {one.name: [*self._sources.get(one.name, ()), one] for one in coming}

    def _walk(self, name: str, sources: Mapping[str, list[ModelSource]]) -> frozenset[str]:
        found: set[str] = set()
        waiting = [name]
        while waiting:
            user = waiting.pop()
            used = set(self.calls.get(user, ()))
            for source in sources.get(user, ()):
                used.update(source.uses, (one for one in source.mentions or () if one in sources))
            waiting += used - found
            found |= used
        return frozenset(found)
