"""Shares out requests among versions by weight, for requests that name no version.

Nothing here is random. A *turn* is a request's number in the order of arrival, which the scheduler
calls its traffic number. It has nothing to do with a turn of the scheduler's loop. `pick` is for
callers that have such a number, and `take_turns` for those that only need the next version.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Protocol, TypeVar


class _ServedVersion(Protocol):
    @property
    def unavailable_reason(self) -> str | None: ...


_V = TypeVar("_V", bound=_ServedVersion)
_T = TypeVar("_T")


def default_shares(
    versions: Mapping[int, _V], traffic: tuple[tuple[int, int], ...]
) -> dict[_V, int]:
    """The weight of each version, by `shoal.traffic`. Without that, the highest gets everything."""
    # During a reload, `traffic` may name a version that is not serving.
    weights = {
        versions[one]: weight for one, weight in sorted(traffic) if weight and one in versions
    }
    # A canary that keeps crashing gets no share while another version can serve.
    healthy = {
        version: weight for version, weight in weights.items() if not version.unavailable_reason
    }
    return healthy or weights or ({versions[max(versions)]: 1} if versions else {})


def pick(weights: Mapping[_T, int], turn: int) -> _T:
    """The candidate that gets this turn. Turns are shared exactly by weight, and never in bursts.

    The result depends only on the arguments, so two models with the same weights always agree.
    """
    before, after = _turns_had(weights, turn), _turns_had(weights, turn + 1)
    return next(candidate for candidate in weights if after[candidate] > before[candidate])


def nth_turn(weights: Mapping[_T, int], candidate: _T, n: int) -> int:
    """The turn at which `pick` gives this candidate for the nth time, counting from 0."""
    total = sum(weights.values())
    periods, rest = divmod(n, weights[candidate])
    within = bisect_right(range(total), rest, key=lambda t: _turns_had(weights, t + 1)[candidate])
    return periods * total + within


def _turns_had(weights: Mapping[_T, int], turns: int) -> dict[_T, int]:
    """How many of the first `turns` each candidate gets. The heaviest gets the remainder."""
    total, had = sum(weights.values()), {}
    for candidate, weight in sorted(weights.items(), key=lambda item: -item[1])[::-1]:
        had[candidate] = turns * weight // total
        turns, total = turns - had[candidate], total - weight
    return had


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
