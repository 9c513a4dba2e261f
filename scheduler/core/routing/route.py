"""Where requests for one model go."""

from collections.abc import Iterable, Mapping

from shoal.config.traffic import pick
from shoal.errors import Code, ShoalError
from shoal.scheduler.core.routing.generation import RouteTarget


class Route:
    """A model's versions, and how they share the requests that name none. It never changes."""

    def __init__(
        self, name: str, versions: dict[int, RouteTarget], weights: Mapping[int, int]
    ) -> None:
        self.name = name
        self.versions = versions
        self.weights = dict(weights)  # By version.
        self._only = versions[next(iter(weights))] if len(weights) == 1 else None

    def same_as(self, other: "Route") -> bool:
        def essence(route: Route) -> object:
            return [(one.generation, one.steps) for one in route.versions.values()], route.weights

        return essence(self) == essence(other)

    def choose(self, version: int | None, turn: int) -> RouteTarget:
        """Raises `ShoalError` if the version is not served."""
        if version is None:
            return self._only or self.versions[pick(self.weights, turn)]
        if version not in self.versions:
            raise no_such_version(self.name, version, self.versions)
        return self.versions[version]

    def acquire(self) -> None:
        for target in self.versions.values():
            target.acquire()

    def release(self) -> None:
        for target in self.versions.values():
            target.release()


def no_such_version(name: str, version: int, served: Iterable[int]) -> ShoalError:
    """Clients match on the first words, which are Triton's."""
    message = f"Request for unknown model: {name!r} has no version {version}"
    return ShoalError(f"{message}; it serves {', '.join(map(str, served))}", Code.NOT_FOUND)
