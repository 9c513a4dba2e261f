"""`--rate-limit`: instances of any model take turns at the resources that they claim.

An instance holds its resources for one batch. Turns go by stride scheduling: each adds the
instance's priority to its count, and the lowest count is next. Time without work earns no credit,
so a model that has been quiet cannot shut out a busy one either.
"""

from collections import Counter
from typing import Protocol

from shoal.config.model import InstanceSpec
from shoal.config.scheduling import RateLimitResource
from shoal.scheduler.core.timers import Timers

# A resource's name; and unless it is global, its GPU's number and any slice's UUID. As in Triton,
# an instance on the CPU counts as on GPU 0.
_Key = tuple[str, int | None, str]


class Claimant(Protocol):
    """An instance's `BatchRunner`, as the rate limiter sees it."""

    @property
    def has_open_calls(self) -> bool: ...

    def take_turn(self) -> None:
        """Its resources are free. If it still has a batch to run, it calls `acquire` now."""


class _ClaimRecord:
    def __init__(self, spec: InstanceSpec, model: str, label: str) -> None:
        self.spec = spec
        self.model = model
        self.label = label  # Of its generation.
        self.needs = {_key(resource, spec): resource.count for resource in spec.claim.resources}
        self.stride = spec.claim.priority
        self.count = 0


class RateLimiter:
    def __init__(self, stated: dict[tuple[str, int | None], int], timers: Timers) -> None:
        self._stated = stated
        self._timers = timers
        self._claimants: dict[Claimant, _ClaimRecord] = {}
        self._largest: dict[_Key, Counter[int]] = {}  # How many instances need each amount.
        self._used: Counter[_Key] = Counter()
        self._holders: dict[Claimant, None] = {}
        self._line: dict[Claimant, None] = {}
        self._chosen: Claimant | None = None
        self._count = 0  # Of the instance that ran last, before it did.

    def add(self, instance: Claimant, spec: InstanceSpec, model: str, label: str) -> str | None:
        """Return why the instance could never run, if so."""
        claimant = _ClaimRecord(spec, model, label)
        for resource in spec.claim.resources:
            if error := self._claim_error(claimant, resource):
                return error
        self._claimants[instance] = claimant
        for key, count in claimant.needs.items():
            self._largest.setdefault(key, Counter())[count] += 1
        self._timers.wake_last(self)
        return None

    def forget(self, instance: Claimant) -> None:
        self._line.pop(instance, None)
        if claimant := self._claimants.pop(instance, None):
            for key, count in claimant.needs.items():
                self._largest[key] -= Counter([count])
                if not self._largest[key]:
                    del self._largest[key]
            self._timers.wake_last(self)

    def ask(self, instance: Claimant) -> bool:
        """For an instance that has a batch due. If this returns False, it is given a turn later."""
        if instance is self._chosen:
            return True
        if instance not in self._line:
            claimant = self._claimants[instance]
            claimant.count = max(claimant.count, self._count)
            self._line[instance] = None
        self._timers.wake_last(self)  # When all who want a turn in this moment have said so.
        return False

    def acquire(self, instance: Claimant) -> None:
        claimant = self._claimants[instance]
        self._chosen = None
        self._holders[instance] = None
        self._used.update(claimant.needs)
        self._count = max(self._count, claimant.count)
        claimant.count += claimant.stride

    def release(self, instance: Claimant) -> None:
        if instance in self._holders:
            del self._holders[instance]
            self._used.subtract(self._claimants[instance].needs)
            self._timers.wake_last(self)

    def blockers(self, instance: Claimant) -> list[Claimant]:
        """Those that hold what it lacks."""
        needs = self._claimants[instance].needs
        lacking = {key for key, count in needs.items() if count > self._free(key)}
        return [one for one in self._holders if not lacking.isdisjoint(self._claimants[one].needs)]

    def advance(self, now_ns: int) -> None:
        # What an instance waits for is kept for it, or small claims would starve a large one. Not
        # while a holder waits for a call, though: the model that it calls may be further back.
        keeping = not any(holder.has_open_calls for holder in self._holders)
        kept: Counter[_Key] = Counter()
        for instance in sorted(self._line, key=lambda one: self._claimants[one].count):
            if instance not in self._line:  # It has gone since.
                continue
            needs = self._claimants[instance].needs
            if all(count <= self._free(key) - kept[key] for key, count in needs.items()):
                del self._line[instance]
                self._chosen = instance
                instance.take_turn()
                self._chosen = None
            elif keeping:
                kept.update(needs)

    def _free(self, key: _Key) -> int:
        stated = self._stated_count(key)
        return (max(self._largest[key]) if stated is None else stated) - self._used[key]

    def _stated_count(self, key: _Key) -> int | None:
        return self._stated.get(key[:2], self._stated.get((key[0], None)))

    def _claim_error(self, claimant: _ClaimRecord, resource: RateLimitResource) -> str | None:
        name, stated = resource.name, self._stated_count(_key(resource, claimant.spec))
        if stated is not None and resource.count > stated:
            return (
                f"an instance needs {resource.count} of the resource {name!r}, "
                f"and --rate-limit-resource provides {stated}"
            )
        for other in self._claimants.values():
            scopes = {one.is_global for one in other.spec.claim.resources if one.name == name}
            if scopes - {resource.is_global} and other.model != claimant.model:
                both = f"both here and in {other.label}"
                return f"the resource {name!r} must be global {both}, or in neither"
        return None


def _key(resource: RateLimitResource, spec: InstanceSpec) -> _Key:
    if resource.is_global:
        return resource.name, None, ""
    return resource.name, spec.ordinal, "".join(one.uuid for one in spec.devices if one.parent)
