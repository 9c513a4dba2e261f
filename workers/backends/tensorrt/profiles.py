"""Optimisation profiles: the shapes that each allows, and the best one for a batch."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from shoal.config.model import Shape
from shoal.errors import ConfigError

Sizes = Mapping[str, Shape]  # Of each input: its shape, or the values of a shape tensor.


class Range(Struct, frozen=True):
    least: Shape
    best: Shape
    most: Shape

    def allows(self, sizes: Shape) -> bool:
        return len(sizes) == len(self.least) and all(
            low <= size <= high
            for low, size, high in zip(self.least, sizes, self.most, strict=True)
        )


class Profile(Struct, frozen=True):
    index: int
    ranges: dict[str, Range]

    def allows(self, sizes: Sizes) -> bool:
        return all(allowed.allows(sizes[name]) for name, allowed in self.ranges.items())

    def distance(self, sizes: Sizes) -> int:
        """From the sizes that its kernels were chosen for."""
        return sum(
            abs(size - best)
            for name, allowed in self.ranges.items()
            for size, best in zip(sizes[name], allowed.best, strict=True)
        )


def named_profiles(profiles: Sequence[Profile], names: Sequence[str]) -> list[Profile]:
    """Those that an instance group names by number. As in Triton, the default is the first."""
    by_name = {str(profile.index): profile for profile in profiles}
    for name in names:
        if name not in by_name:
            raise ConfigError(
                f"the plan has no optimisation profile {name!r}",
                ("instance_group",),
                f"name one of its profiles: {', '.join(map(repr, by_name))}",
            )
    return [profile for name, profile in by_name.items() if name in (names or ("0",))]


def best_profile(profiles: Sequence[Profile], sizes: Sizes) -> Profile | None:
    fitting = [profile for profile in profiles if profile.allows(sizes)]
    return min(fitting, key=lambda profile: profile.distance(sizes), default=None)


def describe_misfit(profiles: Sequence[Profile], sizes: Sizes) -> str:
    reasons = [
        f"profile {profile.index} takes input {name!r} from {list(allowed.least)} "
        f"to {list(allowed.most)}, not {list(sizes[name])}"
        for profile in profiles
        for name, allowed in profile.ranges.items()
        if not allowed.allows(sizes[name])
    ]
    return f"no optimisation profile fits: {'; '.join(reasons)}"
