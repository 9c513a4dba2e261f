"""Where requests for one model go."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from shoal.config.traffic import pick
from shoal.errors import Code, ShoalError
from shoal.scheduler.core.job import Job

if TYPE_CHECKING:
    from shoal.scheduler.core.ensembles.binding import Binding
    from shoal.scheduler.core.generation import Generation


class Target:
    """One generation, as a place to send a step or a call."""

    def __init__(
        self, generation: "Generation", submit: Callable[[Job], None], inner: "Binding | None"
    ) -> None:
        self.generation = generation
        self.batched = generation.spec.max_batch_size > 0
        self.submit = submit
        self.inner = inner  # If it is an ensemble: the generations that its own steps go to.
        self.decoupled: bool = any(inner.decoupled) if inner else generation.spec.decoupled

    def acquire(self) -> None:
        """Keep it taking jobs until as many calls of `release`, even once it is replaced."""
        self.generation.pin()
        if self.inner is not None:
            self.inner.acquire()

    def release(self) -> None:
        if self.inner is not None:
            self.inner.release()
        self.generation.unpin()


class Route:
    """A model's versions, and how they share the requests that name none. It never changes."""

    def __init__(self, name: str, versions: dict[int, Target], weights: Mapping[int, int]) -> None:
        self.name = name
        self.versions = versions
        self.weights = dict(weights)  # By version.
        self._only = versions[next(iter(weights))] if len(weights) == 1 else None

    def same_as(self, other: "Route") -> bool:
        def essence(route: Route) -> object:
            return [(one.generation, one.inner) for one in route.versions.values()], route.weights

        return essence(self) == essence(other)

    def choose(self, version: int | None, turn: int) -> Target:
        """Raises `ShoalError` if the version is not served."""
        if version is None:
            return self._only or self.versions[pick(self.weights, turn)]
        if version not in self.versions:
            served = ", ".join(map(str, self.versions))
            message = (
                f"Request for unknown model: {self.name!r} has no version {version}; "
                f"it serves {served}"
            )
            raise ShoalError(message, Code.NOT_FOUND)
        return self.versions[version]

    def acquire(self) -> None:
        for target in self.versions.values():
            target.acquire()

    def release(self) -> None:
        for target in self.versions.values():
            target.release()
