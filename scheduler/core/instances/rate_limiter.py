"""`--rate-limit`: instances of any model take turns at the resources that they claim.

An instance holds its resources for one batch. The order of turns is by stride scheduling. Each
instance has a *virtual time*, to which every turn adds the instance's `priority`, and the lowest
virtual time goes next. So an instance of priority 2 gets half as many turns as one of priority 1.

An instance that has had no work is moved up to the present virtual time when it next asks.
Otherwise it would have saved up turns, and could shut out a busy one.
"""

from collections import Counter
from typing import Protocol

from shoal.config.model import InstanceSpec
from shoal.config.scheduling import RateLimitResource
from shoal.scheduler.core.timers import Timers

# Identifies one supply of a resource: its name, the GPU's number, and the UUID of any MIG slice. A
# global resource has neither of the last two. As in Triton, a CPU instance counts as on GPU 0.
_Key = tuple[str, int | None, str]


class Claimant(Protocol):
    """An instance's `BatchRunner`, as the rate limiter sees it."""

    @property
    def has_open_calls(self) -> bool:
        """Whether the model is waiting for a call to another model."""

    def take_turn(self) -> None:
        """The instance's resources are free. If it still has a batch, it calls `acquire` now."""


class _ClaimRecord:
    """What one instance needs for each batch, and where it stands in the order of turns."""

    def __init__(self, spec: InstanceSpec, model: str, label: str) -> None:
        self.spec = spec
        self.model = model
        self.label = label  # Names the instance's model and version in errors.
        self.needs = {_key(resource, spec): resource.count for resource in spec.claim.resources}
        self.stride = spec.claim.priority
        self.virtual_time = 0


class RateLimiter:
    """Decides which instances may run a batch.

    An instance calls `ask` when it has a batch due. The limiter calls its `take_turn` when it may
    run, and the instance then calls `ask` again, `acquire`, and after the batch `release`.
    """

    def __init__(self, stated: dict[tuple[str, int | None], int], timers: Timers) -> None:
        """`stated` has the amounts that `--rate-limit-resource` gives, by name and GPU."""
        self._stated = stated
        self._timers = timers
        self._records: dict[Claimant, _ClaimRecord] = {}
        # How many instances need each amount of a resource. If no amount is stated, the supply is
        # the largest need.
        self._amounts_needed: dict[_Key, Counter[int]] = {}
        self._used: Counter[_Key] = Counter()
        self._holders: dict[Claimant, None] = {}  # The instances that are running a batch.
        self._line: dict[Claimant, None] = {}  # The instances that wait for a turn.
        self._chosen: Claimant | None = None  # The instance whose `take_turn` is being called.
        self._virtual_time = 0  # The highest virtual time at which a turn has begun.

    def add(self, instance: Claimant, spec: InstanceSpec, model: str, label: str) -> str | None:
        """Register an instance's claim. Return why the claim could never be met, or None."""
        record = _ClaimRecord(spec, model, label)
        for resource in spec.claim.resources:
            if error := self._claim_error(record, resource):
                return error
        self._records[instance] = record
        for key, count in record.needs.items():
            self._amounts_needed.setdefault(key, Counter())[count] += 1
        self._timers.wake_last(self)
        return None

    def forget(self, instance: Claimant) -> None:
        self._line.pop(instance, None)
        if record := self._records.pop(instance, None):
            for key, count in record.needs.items():
                self._amounts_needed[key] -= Counter([count])
                if not self._amounts_needed[key]:
                    del self._amounts_needed[key]
            self._timers.wake_last(self)

    def ask(self, instance: Claimant) -> bool:
        """Return whether it is this instance's turn. If not, the instance joins the line."""
        if instance is self._chosen:
            return True
        if instance not in self._line:
            record = self._records[instance]
            record.virtual_time = max(record.virtual_time, self._virtual_time)
            self._line[instance] = None
        self._timers.wake_last(self)  # Choose once all who want to run now have asked.
        return False

    def acquire(self, instance: Claimant) -> None:
        record = self._records[instance]
        self._chosen = None
        self._holders[instance] = None
        self._used.update(record.needs)
        self._virtual_time = max(self._virtual_time, record.virtual_time)
        record.virtual_time += record.stride

    def release(self, instance: Claimant) -> None:
        if instance in self._holders:
            del self._holders[instance]
            self._used.subtract(self._records[instance].needs)
            self._timers.wake_last(self)

    def blockers(self, instance: Claimant) -> list[Claimant]:
        """The instances that hold a resource of which this one cannot get enough."""
        needs = self._records[instance].needs
        lacking = {key for key, count in needs.items() if count > self._free(key)}
        return [one for one in self._holders if not lacking.isdisjoint(self._records[one].needs)]

    def advance(self, now_ns: int) -> None:
        # What an instance waits for is reserved for it, or small claims would starve a large one.
        # That is suspended while a holder waits for a call, because the model that it calls may be
        # further back in the line.
        reserving = not any(holder.has_open_calls for holder in self._holders)
        reserved: Counter[_Key] = Counter()
        for instance in sorted(self._line, key=lambda one: self._records[one].virtual_time):
            if instance not in self._line:  # It was removed during an earlier instance's turn.
                continue
            needs = self._records[instance].needs
            if all(count <= self._free(key) - reserved[key] for key, count in needs.items()):
                del self._line[instance]
                self._chosen = instance
                instance.take_turn()
                self._chosen = None
            elif reserving:
                reserved.update(needs)

    def _free(self, key: _Key) -> int:
        """How much of a resource no running batch holds."""
        stated = self._stated_count(key)
        return (max(self._amounts_needed[key]) if stated is None else stated) - self._used[key]

    def _stated_count(self, key: _Key) -> int | None:
        return self._stated.get(key[:2], self._stated.get((key[0], None)))

    def _claim_error(self, record: _ClaimRecord, resource: RateLimitResource) -> str | None:
        name, stated = resource.name, self._stated_count(_key(resource, record.spec))
        if stated is not None and resource.count > stated:
            return (
                f"an instance needs {resource.count} of the resource {name!r}, "
                f"and --rate-limit-resource provides {stated}"
            )
        for other in self._records.values():
            scopes = {one.is_global for one in other.spec.claim.resources if one.name == name}
            if scopes - {resource.is_global} and other.model != record.model:
                both = f"both here and in {other.label}"
                return f"the resource {name!r} must be global {both}, or in neither"
        return None


def _key(resource: RateLimitResource, spec: InstanceSpec) -> _Key:
    if resource.is_global:
        return resource.name, None, ""
    return resource.name, spec.ordinal, "".join(one.uuid for one in spec.devices if one.parent)
