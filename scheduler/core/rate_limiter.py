"""`--rate-limit`: instances of any model take turns at the resources that they claim.

An instance holds its resources for one batch. Turns go by stride scheduling: each adds the
instance's priority to its count, and the lowest count is next. Time without work earns no credit,
so a model that has been quiet cannot shut out a busy one either.
"""

from collections import Counter
from typing import TYPE_CHECKING

from shoal.config.model import InstanceSpec
from shoal.config.scheduling import Resource, ResourceClaim
from shoal.scheduler.core.agenda import Agenda

if TYPE_CHECKING:
    from shoal.scheduler.core.instance import Instance

# A resource's name; and unless it is global, its GPU's number and any slice's UUID. As in Triton,
# an instance on the CPU counts as on GPU 0.
_Key = tuple[str, int | None, str]


class _Claimant:
    def __init__(self, spec: InstanceSpec) -> None:
        self.needs = {_key(resource, spec): resource.count for resource in spec.claim.resources}
        self.stride = spec.claim.priority
        self.count = 0


class RateLimiter:
    def __init__(self, stated: dict[tuple[str, int | None], int], agenda: Agenda) -> None:
        self._stated = stated
        self._agenda = agenda
        self._claimants: dict[Instance, _Claimant] = {}
        self._largest: dict[_Key, Counter[int]] = {}  # How many instances need each amount.
        self._used: Counter[_Key] = Counter()
        self._holders: dict[Instance, None] = {}
        self._line: dict[Instance, None] = {}
        self._chosen: Instance | None = None
        self._count = 0  # Of the instance that ran last, before it did.

    def enrol(self, instance: "Instance", claim: ResourceClaim) -> str:
        """Return why the instance could never run, if so."""
        for resource in claim.resources:
            if objection := self._objection(instance, resource):
                return objection
        claimant = self._claimants[instance] = _Claimant(instance.spec)
        for key, count in claimant.needs.items():
            self._largest.setdefault(key, Counter())[count] += 1
        self._agenda.wake_last(self)
        return ""

    def forget(self, instance: "Instance") -> None:
        self._line.pop(instance, None)
        if claimant := self._claimants.pop(instance, None):
            for key, count in claimant.needs.items():
                self._largest[key] -= Counter([count])
                if not self._largest[key]:
                    del self._largest[key]
            self._agenda.wake_last(self)

    def ask(self, instance: "Instance") -> bool:
        """For an instance that has a batch due. If this returns False, it is given a turn later."""
        if instance is self._chosen:
            return True
        if instance not in self._line:
            claimant = self._claimants[instance]
            claimant.count = max(claimant.count, self._count)
            self._line[instance] = None
        self._agenda.wake_last(self)  # When all who want a turn in this moment have said so.
        return False

    def acquire(self, instance: "Instance") -> None:
        claimant = self._claimants[instance]
        self._chosen = None
        self._holders[instance] = None
        self._used.update(claimant.needs)
        self._count = max(self._count, claimant.count)
        claimant.count += claimant.stride

    def release(self, instance: "Instance") -> None:
        if instance in self._holders:
            del self._holders[instance]
            self._used.subtract(self._claimants[instance].needs)
            self._agenda.wake_last(self)

    def blockers(self, instance: "Instance") -> "list[Instance]":
        """Those that hold what it lacks."""
        needs = self._claimants[instance].needs
        lacking = {key for key, count in needs.items() if count > self._free(key)}
        return [one for one in self._holders if not lacking.isdisjoint(self._claimants[one].needs)]

    def advance(self, now_ns: int) -> None:
        # What an instance waits for is kept for it, or small claims would starve a large one. Not
        # while a holder waits for a call, though: the model that it calls may be further back.
        keeping = not any(holder.caller.jobs for holder in self._holders)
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

    def _objection(self, instance: "Instance", resource: Resource) -> str:
        name, stated = resource.name, self._stated_count(_key(resource, instance.spec))
        if stated is not None and resource.count > stated:
            return (
                f"an instance needs {resource.count} of the resource {name!r}, "
                f"and --rate-limit-resource provides {stated}"
            )
        for other in self._claimants:
            scopes = {one.is_global for one in other.spec.claim.resources if one.name == name}
            if (
                scopes - {resource.is_global}
                and other.owner.source.name != instance.owner.source.name
            ):
                both = f"both here and in {other.owner.label}"
                return f"the resource {name!r} must be global {both}, or in neither"
        return ""


def _key(resource: Resource, spec: InstanceSpec) -> _Key:
    if resource.is_global:
        return resource.name, None, ""
    return resource.name, spec.ordinal, "".join(one.uuid for one in spec.devices if one.parent)
