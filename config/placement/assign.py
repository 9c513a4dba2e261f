"""From a model's instance groups and the machine's devices to workers, each with its place."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from shoal.config.devices import Device, DeviceInventory, GpuRules
from shoal.config.model import Config, InstanceSpec, ModelSource, PlacementRequest, SliceChoice
from shoal.config.placement.instances import MAX_INSTANCES, claims_of
from shoal.errors import ConfigError

_FALLBACK: Final = "use kind: KIND_CPU, or start the server with --cpu-fallback=true"
_NO_FALLBACK: Final = "TensorRT needs a GPU, even under --cpu-fallback=true"


class Neighbours(Struct, frozen=True):
    """The other models. One that has a choice of slices leaves `named` and `vacated` to last."""

    settled: Mapping[str, ModelSource] = {}  # As placed.
    named: Collection[str] = ()  # What the models that are being placed ask for by name.
    vacated: Collection[str] = ()  # The devices that those were on, and would rather stay on.


def needs_inventory(source: ModelSource) -> bool:
    return any(wish.kind != "CPU" for wish in source.placement_requests)


def reserves_slices(source: ModelSource) -> bool:
    return any(wish.exclusive for wish in source.placement_requests)


def uuids_of(source: ModelSource, reserved: bool = False) -> Iterator[str]:
    for instance in source.instances:
        if instance.exclusive or not reserved:
            yield from (device.uuid for device in instance.devices)


def place(
    source: ModelSource,
    inventory: DeviceInventory,
    rules: GpuRules,
    neighbours: Neighbours,
    previous: ModelSource | None = None,
) -> ModelSource:
    """`previous` is this model as it was last placed. Raises `ConfigError`."""
    if not source.placement_requests:
        return source
    return _Placer(source, inventory, rules, neighbours, previous).run()


def off_server(source: ModelSource, filename: str) -> ModelSource:
    """For loading `filename` where nothing places it: on the CPU, if its backend can run there."""
    config = source.config | {"default_model_filename": filename, "cc_model_filenames": {}}
    source = replace(source, config=config)
    if _needs_gpu(source):
        first = replace(
            source.instances[0], kind="GPU", profiles=source.placement_requests[0].profiles
        )
        return replace(source, instances=(first,))
    return place(source, DeviceInventory(), GpuRules(cpu_fallback=True), Neighbours())


class _Placer:
    def __init__(
        self,
        source: ModelSource,
        inventory: DeviceInventory,
        rules: GpuRules,
        neighbours: Neighbours,
        previous: ModelSource | None,
    ) -> None:
        self._source = source
        self._inventory = inventory
        self._rules = rules
        self._warnings: list[str] = []
        self._neighbours = neighbours
        self._way_out = _NO_FALLBACK if _needs_gpu(source) else _FALLBACK
        self._had = set(uuids_of(previous)) if previous else set()
        others = neighbours.settled.items() if needs_inventory(source) else ()
        self._users = {uuid: name for name, other in others for uuid in uuids_of(other)}
        self._reserved = {
            uuid: name for name, other in others for uuid in uuids_of(other, reserved=True)
        }
        self._crowds = Counter(uuid for _, other in others for uuid in uuids_of(other))
        # A model whose move failed may linger on a slice that this one has reserved since.
        held = set(uuids_of(previous, reserved=True)) if previous else set()
        self._held = held - self._reserved.keys()

    def run(self) -> ModelSource:
        source = self._source
        groups = []
        instances: list[InstanceSpec] = []
        numbered: Counter[str] = Counter()  # Groups may share a name, but instances do not.
        written = zip(source.config["instance_group"], source.placement_requests, strict=True)
        for index, ((group, wish), claim) in enumerate(
            zip(written, claims_of(source.config), strict=True)
        ):
            if group["passive"]:
                groups.append(group)
                continue
            kind, places = self._places(index, group, wish)
            if len(instances) + len(places) * group["count"] > MAX_INSTANCES:
                message = f"a model can have at most {MAX_INSTANCES} instances, on all its devices"
                raise ConfigError(message, ("instance_group", index, "count"), "lower the count")
            for devices in places:
                for _ in range(group["count"]):
                    name = f"{group['name']}_{numbered[group['name']]}"
                    numbered[group["name"]] += 1
                    ordinal = self._ordinal(devices[0]) if devices else 0
                    cores = self._cores(group, kind, devices, ordinal)
                    instances.append(
                        InstanceSpec(
                            name,
                            kind,
                            claim,
                            devices,
                            ordinal,
                            cores,
                            wish.profiles,
                            wish.exclusive,
                        )
                    )
            ordinals = sorted({self._ordinal(one) for devices in places for one in devices})
            gpus = group["gpus"] if kind == "MODEL" else ordinals
            groups.append(group | {"kind": f"KIND_{kind}", "gpus": gpus})
        return replace(
            source,
            config=source.config | {"instance_group": groups},
            instances=tuple(instances),
            warnings=(*source.warnings, *dict.fromkeys(self._warnings)),
        )

    def _places(
        self, index: int, group: Config, wish: PlacementRequest
    ) -> tuple[str, list[tuple[Device, ...]]]:
        """The kind that the group comes to, and the devices that each set of its workers sees."""
        if wish.kind == "CPU":
            return "CPU", [()]
        try:
            devices = self._devices(index, group, wish)
        except ConfigError as error:
            insists = wish.kind == "GPU" or wish.slices or group["gpus"]
            if _needs_gpu(self._source) or (insists and not self._rules.cpu_fallback):
                raise
            # Where a machine simply has no GPU, a model that names none expects the CPU.
            if insists or self._inventory.visible or self._inventory.problem:
                self._warnings.append(
                    f"model {self._source.name!r} runs on the CPU: {error.message}"
                )
            return "MODEL" if wish.kind == "MODEL" else "CPU", [()]
        if wish.kind != "MODEL":
            return "GPU", [(device,) for device in devices]
        # A process can use only one slice, and none beside a whole GPU.
        seen = tuple(one for one in devices if not one.parent) or tuple(devices[:1])
        if len(seen) < len(devices) and (wish.slices or group["gpus"]):
            self._warnings.append(
                f"model {self._source.name!r} gets only {', '.join(one.uuid for one in seen)}: "
                "a process of KIND_MODEL can use one MIG slice, and nothing beside it"
            )
        return "MODEL", [seen]

    def _devices(self, index: int, group: Config, wish: PlacementRequest) -> list[Device]:
        visible, field = self._inventory.visible, ("instance_group", index)
        if not visible:
            raise ConfigError(f"there is no usable GPU: {self._why_none()}", field, self._way_out)
        if wish.no_gpu_reason:
            raise ConfigError(wish.no_gpu_reason, field, self._way_out)
        for ordinal in group["gpus"]:
            if not 0 <= ordinal < len(visible):
                message = f"there is no GPU {ordinal}: the server sees {len(visible)}"
                raise ConfigError(message, (*field, "gpus"), self._mend("count from 0"))
            if reason := self._unfit(visible[ordinal], sharing=not wish.slices):
                message = f"GPU {ordinal} {reason}"
                raise ConfigError(message, (*field, "gpus"), self._mend("name another"))
        named = [visible[ordinal] for ordinal in group["gpus"]] or visible
        fit = (one for one in named if not self._unfit(one, sharing=not wish.slices))
        candidates = list(dict.fromkeys(one for gpu in fit for one in self._inventory.usable(gpu)))
        if not candidates:
            reasons = (f"GPU {n} {self._unfit(one, True)}" for n, one in enumerate(visible))
            raise ConfigError(f"there is no usable GPU: {'; '.join(reasons)}", field, self._way_out)
        if not wish.slices:
            return [one for one in candidates if one.uuid not in self._reserved]
        chosen: list[Device] = []
        # A profile must not take the slice that a UUID beside it names.
        for choice in sorted(wish.slices, key=lambda choice: not choice.is_uuid):
            left = [one for one in candidates if one.parent and one not in chosen]
            chosen += self._slices(choice, left, wish.exclusive, field)
        return chosen

    def _unfit(self, visible: Device, sharing: bool) -> str:
        """Why nothing can be put on it, if so. Who names slices hears of reservations later."""
        least, usable = self._rules.min_capability, self._inventory.usable(visible)
        if visible.capability and float(visible.capability) < least:
            flag = f"--min-supported-compute-capability={least:.1f}"
            return f"has compute capability {visible.capability}, below {flag}"
        if not usable:
            return "is in MIG mode, and has no slices"
        if sharing and all(one.uuid in self._reserved for one in usable):
            return f"is reserved for {_holders(usable, self._reserved)}"
        return ""

    def _slices(
        self,
        choice: SliceChoice,
        slices: list[Device],
        exclusive: bool,
        field: tuple[str | int, ...],
    ) -> list[Device]:
        matching = [one for one in slices if choice.name in (one.uuid, one.profile)]
        taken = self._users if exclusive else self._reserved
        free = [one for one in matching if one.uuid not in taken or one.uuid in self._held]
        needed = choice.count or 1
        if len(free) >= needed:
            best = sorted(free, key=self._reluctance)[: choice.count or len(free)]
            return [one for one in free if one in best]
        if len(matching) >= needed:
            held = f"{'in use by' if exclusive else 'reserved for'} {_holders(matching, taken)}"
            message = f"too few {choice.name} slices are left: the others are {held}"
            if choice.is_uuid:
                message = f"the slice {choice.name} is {held}"
        else:
            offered = Counter(one.profile for one in slices)
            there = ", ".join(f"{count} of {profile}" for profile, count in offered.items())
            wanted = f"{needed} MIG slice{'s' * (needed > 1)} of {choice.name}"
            if choice.is_uuid:
                wanted = f"the slice {choice.name}"
            message = f"it needs {wanted}, and the GPUs that it may use have {there or 'no slices'}"
        raise ConfigError(message, field, self._mend("see `shoal gpus`"))

    def _reluctance(self, device: Device) -> tuple[bool, bool, int]:
        """A model stays where it is, unless it would shut out another. Else it avoids crowds."""
        uuid, neighbours = device.uuid, self._neighbours
        is_new = uuid not in self._had
        is_asked_for = uuid in neighbours.named and (is_new or reserves_slices(self._source))
        return is_asked_for, is_new, self._crowds[uuid] + (uuid in neighbours.vacated)

    def _mend(self, first: str) -> str:
        return first if _needs_gpu(self._source) else f"{first}; or {_FALLBACK}"

    def _why_none(self) -> str:
        if self._inventory.devices:
            return f"CUDA_VISIBLE_DEVICES={self._rules.visible!r} leaves none"
        if self._rules.monitored:
            return self._inventory.problem or "NVML lists none"
        return "NVIDIA's driver is not installed (libnvidia-ml.so.1 was not found)"

    def _ordinal(self, device: Device) -> int:
        uuids = [one.uuid for one in self._inventory.visible]
        return uuids.index(device.uuid if device.uuid in uuids else device.parent)

    def _cores(
        self, group: Config, kind: str, devices: tuple[Device, ...], ordinal: int
    ) -> tuple[int, ...]:
        """As in Triton, a group that names no host policy has `gpu_N`, `cpu` or `model`."""
        policy = group["host_policy"] or (f"gpu_{ordinal}" if kind == "GPU" else kind.lower())
        if policy in self._rules.host_policies:
            return self._rules.host_policies[policy]
        if group["host_policy"]:
            problem = f"--host-policy does not define {policy!r}, so it has no effect"
            self._warnings.append(f"model {self._source.name!r}: {problem}")
        return tuple(sorted({core for device in devices for core in device.cores}))


def _needs_gpu(source: ModelSource) -> bool:
    return source.backend == "tensorrt" and not source.backend_file


def _holders(devices: list[Device], holders: Mapping[str, str]) -> str:
    return ", ".join(sorted({repr(holders[one.uuid]) for one in devices if one.uuid in holders}))
