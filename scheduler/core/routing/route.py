"""Where requests for one model go."""

from collections.abc import Iterable, Mapping

from shoal.config.traffic import pick
from shoal.errors import Code, ShoalError
from shoal.scheduler.core.routing.generation import RouteTarget


class Route:
    """A model's served versions at one moment. A route never changes: a new one replaces it."""

    def __init__(
        self, name: str, versions: dict[int, RouteTarget], weights: Mapping[int, int]
    ) -> None:
        self.name = name
        self.versions = versions
        self.weights = dict(weights)  # Each version's share of the requests that name no version.
        # The target of all those requests, if only one version has a share.
        self._sole_target = versions[next(iter(weights))] if len(weights) == 1 else None

    def same_as(self, other: "Route") -> bool:
        """Whether both routes have the same generations, steps and weights."""

        def contents(route: Route) -> object:
            return [(one.generation, one.steps) for one in route.versions.values()], route.weights

        return contents(self) == contents(other)

    def choose(self, version: int | None, traffic_number: int) -> RouteTarget:
        """Return a version's target. Raises `ShoalError` if that version is not served.

        Without a version, the request's traffic number picks one by weight.
        """
        if version is None:
            return self._sole_target or self.versions[pick(self.weights, traffic_number)]
        if version not in self.versions:
            raise no_such_version(self.name, version, self.versions)
        return self.versions[version]

    def acquire(self) -> None:
        """Pin the generations of all versions until `release` is called."""
        for target in self.versions.values():
            target.acquire()

    def release(self) -> None:
        for target in self.versions.values():
            target.release()


def no_such_version(name: str, version: int, served: Iterable[int]) -> ShoalError:
    """The error for a version that is not served. Clients match on Triton's first words."""
    message = f"Request for unknown model: {name!r} has no version {version}"
    return ShoalError(f"{message}; it serves {', '.join(map(str, served))}", Code.NOT_FOUND)
