"""Which version takes a request that names none."""

from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Protocol, TypeVar


class _Version(Protocol):
    @property
    def trouble(self) -> str: ...


_V = TypeVar("_V", bound=_Version)
_T = TypeVar("_T")


def default_shares(
    versions: Mapping[int, _V], traffic: tuple[tuple[int, int], ...]
) -> dict[_V, int]:
    """The versions that share such requests, with their weights: by default, the highest alone."""
    # During a reload, the split may name a version that is not serving.
    weights = {
        versions[one]: weight for one, weight in sorted(traffic) if weight and one in versions
    }
    # A canary that keeps crashing gets no share while another version can serve.
    healthy = {version: weight for version, weight in weights.items() if not version.trouble}
    return healthy or weights or ({versions[max(versions)]: 1} if versions else {})


def pick(weights: Mapping[_T, int], turn: int) -> _T:
    """Whose turn it is. Consecutive turns are shared out exactly by weight, and never in bursts.

    The answer depends on nothing else, so two models with the same split agree on every turn.
    """
    total = sum(weights.values())
    # The lightest first, which leaves the very first turn to the heaviest.
    for candidate, weight in sorted(weights.items(), key=lambda item: -item[1])[::-1]:
        taken = turn * weight // total  # How many of the earlier turns were this one's.
        if (turn + 1) * weight // total > taken:
            return candidate
        turn, total = turn - taken, total - weight
    raise ValueError("there is nothing to pick from")


def take_turns(weights: Mapping[_T, int]) -> Iterator[_T]:
    """Smooth weighted round robin: exact in the long run, and never in bursts."""
    return _weighted_turns(weights) if len(weights) > 1 else cycle(weights)


def _weighted_turns(weights: Mapping[_T, int]) -> Iterator[_T]:
    total = sum(weights.values())
    credit = dict.fromkeys(weights, 0)
    while True:
        for candidate, weight in weights.items():
            credit[candidate] += weight
        chosen = max(credit, key=credit.__getitem__)
        credit[chosen] -= total
        yield chosen
