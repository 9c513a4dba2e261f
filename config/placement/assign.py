"""Assigns a model's instances to the machine's GPUs, MIG slices and CPU cores."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from shoal.config.devices import DeviceInventory, GpuDevice, GpuRules
from shoal.config.model import Config, InstanceSpec, ModelSource, PlacementRequest, SliceChoice
from shoal.config.placement.instances import MAX_INSTANCES, claims_of
from shoal.errors import ConfigError, FieldPath

_FALLBACK_HINT: Final = "use kind: KIND_CPU, or start the server with --cpu-fallback=true"
_NO_FALLBACK_HINT: Final = "TensorRT needs a GPU, even under --cpu-fallback=true"


class Neighbours(Struct, frozen=True):
    """The other models' use of the devices, which a placement has to respect.

    A model that has a choice of slices takes those in `named` and `vacated` last.
    """

    settled: Mapping[str, ModelSource] = {}  # The models that are already placed, by name.
    named: Collection[str] = ()  # The slices that models still to be placed ask for by UUID.
    # The devices that those models were on before, and prefer to stay on.
    vacated: Collection[str] = ()


def needs_inventory(source: ModelSource) -> bool:
    """Whether the model may use a GPU, so that the devices must be listed before it is placed."""
    return any(request.kind != "CPU" for request in source.placement_requests)


def reserves_slices(source: ModelSource) -> bool:
    return any(request.exclusive for request in source.placement_requests)


def uuids_of(source: ModelSource, reserved: bool = False) -> Iterator[str]:
    """The device of each instance. With `reserved`, only the slices that the model reserves."""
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
    """Return `source` with devices and cores for its instances. Raises `ConfigError`.

    `previous` is the same model as it was last placed. It stays on those slices where it can.
    """
    if not source.placement_requests:
        return source
    return _Placer(source, inventory, rules, neighbours, previous).run()


def place_without_server(source: ModelSource, filename: str) -> ModelSource:
    """Place a model that is to load `filename` outside a server, as in a check or a test.

    No list of devices is known there, so the model goes on the CPU if its backend can run there.
    """
    config = source.config | {"default_model_filename": filename, "cc_model_filenames": {}}
    source = replace(source, config=config)
    if _needs_gpu(source):
        first = replace(
            source.instances[0], kind="GPU", profiles=source.placement_requests[0].profiles
        )
        return replace(source, instances=(first,))
    return place(source, DeviceInventory(), GpuRules(cpu_fallback=True), Neighbours())


class _Placer:
    """Works out the placement of one model."""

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
        self._no_gpu_hint = _NO_FALLBACK_HINT if _needs_gpu(source) else _FALLBACK_HINT
        self._previous_uuids = set(uuids_of(previous)) if previous else set()
        others = neighbours.settled.items() if needs_inventory(source) else ()
        self._used_by = {uuid: name for name, other in others for uuid in uuids_of(other)}
        self._reserved_by = {
            uuid: name for name, other in others for uuid in uuids_of(other, reserved=True)
        }
        self._instance_counts = Counter(uuid for _, other in others for uuid in uuids_of(other))
        # This model keeps the slices that it reserved before, even if another model is still
        # running on one because its move to a new slice failed.
        held = set(uuids_of(previous, reserved=True)) if previous else set()
        self._still_reserved = held - self._reserved_by.keys()

    def run(self) -> ModelSource:
        source = self._source
        groups = []
        instances: list[InstanceSpec] = []
        numbered: Counter[str] = Counter()  # Groups may share a name, but instances do not.
        written = zip(source.config["instance_group"], source.placement_requests, strict=True)
        for index, ((group, request), claim) in enumerate(
            zip(written, claims_of(source.config), strict=True)
        ):
            if group["passive"]:
                groups.append(group)
                continue
            kind, places = self._kind_and_devices(index, group, request)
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
                            request.profiles,
                            request.exclusive,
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

    def _kind_and_devices(
        self, index: int, group: Config, request: PlacementRequest
    ) -> tuple[str, list[tuple[GpuDevice, ...]]]:
        """The group's final kind, and the sets of devices that each get `count` of its workers."""
        if request.kind == "CPU":
            return "CPU", [()]
        try:
            devices = self._devices(index, group, request)
        except ConfigError as error:
            needs_devices = request.kind == "GPU" or request.slices or group["gpus"]
            if _needs_gpu(self._source) or (needs_devices and not self._rules.cpu_fallback):
                raise
            # Where a machine simply has no GPU, a model that names none expects the CPU.
            if needs_devices or self._inventory.visible or self._inventory.problem:
                self._warnings.append(
                    f"model {self._source.name!r} runs on the CPU: {error.message}"
                )
            return "MODEL" if request.kind == "MODEL" else "CPU", [()]
        if request.kind != "MODEL":
            return "GPU", [(device,) for device in devices]
        # A process can use only one slice, and none beside a whole GPU.
        seen = tuple(one for one in devices if not one.parent) or tuple(devices[:1])
        if len(seen) < len(devices) and (request.slices or group["gpus"]):
            self._warnings.append(
                f"model {self._source.name!r} gets only {', '.join(one.uuid for one in seen)}: "
                "a process of KIND_MODEL can use one MIG slice, and nothing beside it"
            )
        return "MODEL", [seen]

    def _devices(self, index: int, group: Config, request: PlacementRequest) -> list[GpuDevice]:
        """The devices that a group gets. Raises `ConfigError` if its request cannot be met."""
        visible, field = self._inventory.visible, ("instance_group", index)
        if not visible:
            raise ConfigError(
                f"there is no usable GPU: {self._no_devices_reason()}", field, self._no_gpu_hint
            )
        if request.no_gpu_reason:
            raise ConfigError(request.no_gpu_reason, field, self._no_gpu_hint)
        for ordinal in group["gpus"]:
            if not 0 <= ordinal < len(visible):
                message = f"there is no GPU {ordinal}: the server sees {len(visible)}"
                raise ConfigError(message, (*field, "gpus"), self._hint("count from 0"))
            if reason := self._unusable_reason(visible[ordinal], sharing=not request.slices):
                message = f"GPU {ordinal} {reason}"
                raise ConfigError(message, (*field, "gpus"), self._hint("name another"))
        named = [visible[ordinal] for ordinal in group["gpus"]] or visible
        fit = (one for one in named if not self._unusable_reason(one, sharing=not request.slices))
        candidates = list(dict.fromkeys(one for gpu in fit for one in self._inventory.usable(gpu)))
        if not candidates:
            reasons = (
                f"GPU {n} {self._unusable_reason(one, True)}" for n, one in enumerate(visible)
            )
            raise ConfigError(
                f"there is no usable GPU: {'; '.join(reasons)}", field, self._no_gpu_hint
            )
        if not request.slices:
            return [one for one in candidates if one.uuid not in self._reserved_by]
        chosen: list[GpuDevice] = []
        # UUIDs go first, so that a profile cannot take a slice that the same group names by UUID.
        for choice in sorted(request.slices, key=lambda choice: not choice.is_uuid):
            left = [one for one in candidates if one.parent and one not in chosen]
            chosen += self._slices(choice, left, request.exclusive, field)
        return chosen

    def _unusable_reason(self, visible: GpuDevice, sharing: bool) -> str | None:
        """Why no instance can go on this device, or None if it is usable.

        Reservations count only if `sharing`. For a group that names slices, `_slices` reports them.
        """
        least, usable = self._rules.min_capability, self._inventory.usable(visible)
        if visible.capability and float(visible.capability) < least:
            flag = f"--min-supported-compute-capability={least:.1f}"
            return f"has compute capability {visible.capability}, below {flag}"
        if not usable:
            return "is in MIG mode, and has no slices"
        if sharing and all(one.uuid in self._reserved_by for one in usable):
            return f"is reserved for {_holders(usable, self._reserved_by)}"
        return None

    def _slices(
        self,
        choice: SliceChoice,
        slices: list[GpuDevice],
        exclusive: bool,
        field: FieldPath,
    ) -> list[GpuDevice]:
        """Choose among `slices` for one `SliceChoice`. Raises `ConfigError` if too few are free."""
        matching = [one for one in slices if choice.name in (one.uuid, one.profile)]
        taken = self._used_by if exclusive else self._reserved_by
        free = [
            one for one in matching if one.uuid not in taken or one.uuid in self._still_reserved
        ]
        needed = choice.count or 1
        if len(free) >= needed:
            best = sorted(free, key=self._slice_rank)[: choice.count or len(free)]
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
        raise ConfigError(message, field, self._hint("see `shoal gpus`"))

    def _slice_rank(self, device: GpuDevice) -> tuple[bool, bool, int]:
        """A sort key that puts the best slice first.

        A model stays on its previous slice, unless that would shut out a model that names the
        slice. After that, it prefers the slices with the fewest instances.
        """
        uuid, neighbours = device.uuid, self._neighbours
        is_new = uuid not in self._previous_uuids
        is_asked_for = uuid in neighbours.named and (is_new or reserves_slices(self._source))
        return is_asked_for, is_new, self._instance_counts[uuid] + (uuid in neighbours.vacated)

    def _hint(self, first: str) -> str:
        return first if _needs_gpu(self._source) else f"{first}; or {_FALLBACK_HINT}"

    def _no_devices_reason(self) -> str:
        if self._inventory.devices:
            return f"CUDA_VISIBLE_DEVICES={self._rules.visible!r} leaves none"
        if self._rules.monitored:
            return self._inventory.problem or "NVML lists none"
        return "NVIDIA's driver is not installed (libnvidia-ml.so.1 was not found)"

    def _ordinal(self, device: GpuDevice) -> int:
        uuids = [one.uuid for one in self._inventory.visible]
        return uuids.index(device.uuid if device.uuid in uuids else device.parent)

    def _cores(
        self, group: Config, kind: str, devices: tuple[GpuDevice, ...], ordinal: int
    ) -> tuple[int, ...]:
        """The CPU cores to pin a worker to: its host policy's, or else those near its devices.

        As in Triton, a group that names no host policy has the policy `gpu_N`, `cpu` or `model`.
        """
        policy = group["host_policy"] or (f"gpu_{ordinal}" if kind == "GPU" else kind.lower())
        if policy in self._rules.host_policies:
            return self._rules.host_policies[policy]
        if group["host_policy"]:
            problem = f"--host-policy does not define {policy!r}, so it has no effect"
            self._warnings.append(f"model {self._source.name!r}: {problem}")
        return tuple(sorted({core for device in devices for core in device.cores}))


def _needs_gpu(source: ModelSource) -> bool:
    return source.backend == "tensorrt" and not source.backend_file


def _holders(devices: list[GpuDevice], holders: Mapping[str, str]) -> str:
    """The names of the models that hold any of these devices, for a message."""
    return ", ".join(sorted({repr(holders[one.uuid]) for one in devices if one.uuid in holders}))
