"""How models find each other: for the steps of ensembles, and for calls from a model's code."""

from collections.abc import Mapping
from typing import Protocol

from shoal.errors import Code, ShoalError, quote
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.route import Route, no_such_version
from shoal.scheduler.core.timers import Actor, Timers


class PendingSwitch(Protocol):
    """A switch that is still loading, as its new generations see it.

    `releases.switch.Switch` implements it.
    """

    @property
    def on_trial(self) -> bool:
        """Whether a rollout already sends some requests to its new releases."""

    def includes(self, name: str) -> bool:
        """Whether this model is one of those that switch together."""

    def route(self, name: str) -> Route | None:
        """Where the model's requests will go after the switch. None if that is not known yet."""

    def must_wait(self, caller: str, callee: str) -> bool:
        """Whether a call from a new worker is for a release that is still loading."""


class ListedModel(Protocol):
    """What other models may know of a model. `models.lifecycle.ModelLifecycle` implements it.

    `ModelDirectory` explains the methods, under the same names.
    """

    serving: dict[int, Generation]  # The generations that take new requests, by version.

    @property
    def loading(self) -> bool:
        """Whether a load of the model has been ordered and has not ended."""

    @property
    def has_pending_load(self) -> bool:
        """Whether that load has begun to start generations or instances."""

    @property
    def uses(self) -> tuple[str, ...]:
        """The models that it has as steps, if it is an ensemble."""

    def default_shares(self) -> dict[Generation, int]: ...

    def switch_awaited_by(self, generation: Generation) -> PendingSwitch | None: ...

    def unsettled_for(self, switch: PendingSwitch | None) -> bool: ...


class ModelDirectory:
    """A read-only view of all models by name, which wakes those who watch a model for changes."""

    def __init__(self, models: Mapping[str, ListedModel], timers: Timers) -> None:
        self._models = models
        self.listing: tuple[str, ...] = ()  # The names of the repository's models at the last scan.
        self._timers = timers
        self._watchers: dict[str, dict[Actor, None]] = {}  # By the name of the watched model.

    def find(self, name: str, version: int | None) -> Generation:
        """Return the generation that serves a version. Raises `ShoalError` if there is none.

        Without a version, return the highest that has a share of the model's traffic.
        """
        model = self._models.get(name)
        if model is None or not model.serving:
            raise self.not_served_error(name)
        if version is None:
            return list(model.default_shares())[-1]
        if version not in model.serving:
            raise no_such_version(name, version, model.serving)
        return model.serving[version]

    def knows(self, name: str) -> bool:
        """Whether the model is in the repository or on the server, loaded or not."""
        return name in self.listing or name in self._models

    def set_listing(self, listing: tuple[str, ...]) -> None:
        self.listing = listing

    def default_shares(self, name: str) -> dict[Generation, int]:
        """The weight of each generation, for requests that name no version."""
        return self._models[name].default_shares()

    def has_pending_load(self, name: str) -> bool:
        return self._models[name].has_pending_load

    def switch_awaited_by(self, generation: Generation) -> PendingSwitch | None:
        """The switch at which a generation will begin to serve. None if it has begun."""
        return self._models[generation.source.name].switch_awaited_by(generation)

    def unsettled_for(self, name: str, switch: PendingSwitch | None) -> bool:
        """Whether an ensemble that is part of `switch` must wait before it uses this model."""
        return name in self._models and self._models[name].unsettled_for(switch)

    def not_served_error(self, name: str) -> ShoalError:
        """The error for a request to a model that serves no version."""
        if name in self._models and self._models[name].loading:
            return ShoalError(f"model {name!r} is still loading", Code.UNAVAILABLE)
        # Clients match on the first part, which is Triton's.
        message = f"Request for unknown model: {quote(name)} is not found: it is not loaded"
        return ShoalError(message, Code.NOT_FOUND)

    def watch(self, name: str, actor: Actor) -> None:
        """Wake `actor` whenever `changed` is called for this model."""
        self._watchers.setdefault(name, {})[actor] = None

    def unwatch(self, name: str, actor: Actor) -> None:
        del self._watchers[name][actor]
        if not self._watchers[name]:
            del self._watchers[name]

    def changed(self, name: str) -> None:
        for actor in self._watchers.get(name, ()):
            self._timers.wake(actor)

    def cycle_through(self, name: str, uses: tuple[str, ...]) -> list[str] | None:
        """Return a chain of ensembles that leads from `name` back to itself, or None."""
        paths = [[name, used] for used in uses]
        seen = set()
        for path in paths:  # A breadth-first search: the loop appends to the list.
            if path[-1] == name:
                return path
            if path[-1] not in seen and path[-1] in self._models:
                seen.add(path[-1])
                paths += [[*path, used] for used in self._models[path[-1]].uses]
        return None
