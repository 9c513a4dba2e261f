"""How models find each other: for the steps of ensembles, and for calls from a model's code."""

from typing import TYPE_CHECKING

from shoal.errors import Code, ShoalError, quote
from shoal.scheduler.core.agenda import Actor, Agenda

if TYPE_CHECKING:
    from shoal.scheduler.core.generation import Generation
    from shoal.scheduler.core.lifecycle import Model


class Directory:
    def __init__(self, agenda: Agenda) -> None:
        self.models: dict[str, Model] = {}
        self.listing: tuple[str, ...] = ()  # The repository's models, as last scanned.
        self._agenda = agenda
        self._watchers: dict[str, dict[Actor, None]] = {}

    def find(self, name: str, version: int | None) -> "Generation":
        """Raises `ShoalError` if it is not being served."""
        model = self.models.get(name)
        if model is None or not model.serving:
            raise self.absence(name)
        if version is None:
            return list(model.default_shares())[-1]
        if version not in model.serving:
            served = ", ".join(map(str, model.serving))
            message = (
                f"Request for unknown model: {name!r} has no version {version}; it serves {served}"
            )
            raise ShoalError(message, Code.NOT_FOUND)
        return model.serving[version]

    def absence(self, name: str) -> ShoalError:
        """The error for a request to a model that serves no version."""
        if name in self.models and self.models[name].loading:
            return ShoalError(f"model {name!r} is still loading", Code.UNAVAILABLE)
        # Clients match on the first part, which is Triton's.
        message = f"Request for unknown model: {quote(name)} is not found: it is not loaded"
        return ShoalError(message, Code.NOT_FOUND)

    def watch(self, name: str, actor: Actor) -> None:
        self._watchers.setdefault(name, {})[actor] = None

    def unwatch(self, name: str, actor: Actor) -> None:
        del self._watchers[name][actor]
        if not self._watchers[name]:
            del self._watchers[name]

    def changed(self, name: str) -> None:
        for actor in self._watchers.get(name, ()):
            self._agenda.wake(actor)

    def cycle_through(self, name: str, uses: tuple[str, ...]) -> list[str]:
        """A chain of ensembles that leads from this one back to it, if there is one."""
        paths = [[name, used] for used in uses]
        seen = set()
        for path in paths:  # Grows as it goes.
            if path[-1] == name:
                return path
            if path[-1] not in seen and path[-1] in self.models:
                seen.add(path[-1])
                paths += [[*path, used] for used in self.models[path[-1]].uses]
        return []
