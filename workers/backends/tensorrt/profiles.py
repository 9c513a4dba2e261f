"""Optimisation profiles: the shapes that each allows, and the best one for a batch."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from shoal.config.model import Shape
from shoal.errors import ConfigError

Sizes = Mapping[str, Shape]  # For each input, its shape or, for a shape tensor, its values.


class ShapeRange(Struct, frozen=True):
    """The sizes that a profile allows for one input, and those that it was tuned for."""

    minimum: Shape
    optimum: Shape
    maximum: Shape

    def allows(self, sizes: Shape) -> bool:
        return len(sizes) == len(self.minimum) and all(
            low <= size <= high
            for low, size, high in zip(self.minimum, sizes, self.maximum, strict=True)
        )


class OptimizationProfile(Struct, frozen=True):
    """One of the plan's profiles, with a range for each input."""

    index: int
    ranges: dict[str, ShapeRange]

    def allows(self, sizes: Sizes) -> bool:
        return all(allowed.allows(sizes[name]) for name, allowed in self.ranges.items())

    def distance(self, sizes: Sizes) -> int:
        """Return how far `sizes` are from those that the profile was tuned for."""
        return sum(
            abs(size - optimum)
            for name, allowed in self.ranges.items()
            for size, optimum in zip(sizes[name], allowed.optimum, strict=True)
        )


def named_profiles(
    profiles: Sequence[OptimizationProfile], names: Sequence[str]
) -> list[OptimizationProfile]:
    """Return the profiles that an instance group names. As in Triton, the default is the first."""
    by_name = {str(profile.index): profile for profile in profiles}
    for name in names:
        if name not in by_name:
            raise ConfigError(
                f"the plan has no optimisation profile {name!r}",
                ("instance_group",),
                f"name one of its profiles: {', '.join(map(repr, by_name))}",
            )
    return [profile for name, profile in by_name.items() if name in (names or ("0",))]


def best_profile(
    profiles: Sequence[OptimizationProfile], sizes: Sizes
) -> OptimizationProfile | None:
    fitting = [profile for profile in profiles if profile.allows(sizes)]
    return min(fitting, key=lambda profile: profile.distance(sizes), default=None)


def explain_no_profile(profiles: Sequence[OptimizationProfile], sizes: Sizes) -> str:
    reasons = [
        f"profile {profile.index} takes input {name!r} from {list(allowed.minimum)} "
        f"to {list(allowed.maximum)}, not {list(sizes[name])}"
        for profile in profiles
        for name, allowed in profile.ranges.items()
        if not allowed.allows(sizes[name])
    ]
    return f"no optimisation profile fits: {'; '.join(reasons)}"
