"""The machine's GPUs and MIG slices, and what the server's settings say about them."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Final

from msgspec import Struct

# Of a MIG slice, such as 1g.10gb, 1c.3g.40gb (a part of a slice) and 1g.10gb+me.
PROFILE: Final = r"(?:[0-9]+c\.)?[0-9]+g\.[0-9]+gb(?:[+-][a-z.]+)*"


class Device(Struct, frozen=True):
    """A GPU, or a MIG slice of one. A slice has its GPU's index, capability and cores."""

    uuid: str  # With its prefix, GPU- or MIG-, as CUDA_VISIBLE_DEVICES takes it.
    index: int  # NVML's, which is in the order of the PCI bus.
    name: str = ""
    capability: str = ""  # Such as "8.0".
    memory_bytes: int = 0
    cores: tuple[int, ...] = ()  # The CPUs that are near it.
    mig_enabled: bool = False  # Of a GPU: if so, only its slices can run anything.
    parent: str = ""  # Of a slice: its GPU's UUID.
    profile: str = ""  # Of a slice: such as "1g.10gb".


class DeviceInventory(Struct, frozen=True):
    devices: tuple[Device, ...] = ()  # Each GPU, followed by its slices.
    visible: tuple[Device, ...] = ()  # In the order in which `gpus` counts them.
    problem: str = ""  # Why there are none, if NVML could not say.

    def usable(self, device: Device) -> list[Device]:
        """What a worker can be pinned to, for one that is visible."""
        if device.mig_enabled:
            return [one for one in self.devices if one.parent == device.uuid]
        return [device]


class FaultAction(StrEnum):
    """What is done about a device's fault."""

    LOG = "log"
    RESTART = "restart"
    QUARANTINE = "quarantine"


class GpuRules(Struct, frozen=True, kw_only=True):
    monitored: bool = False  # Whether the machine has NVML at all.
    visible: str | None = None  # The server's own CUDA_VISIBLE_DEVICES.
    cpu_fallback: bool = False
    min_capability: float = 0
    host_policies: dict[str, tuple[int, ...]] = {}  # The cores of each.
    actions: dict[
        str, FaultAction
    ] = {}  # By kind of fault. "xid" is for any Xid that is not listed.
    probe_ns: int = 30 * 10**9  # From a quarantine to its first probe; 0 is never.
    patience_ns: int = 15 * 10**9  # For one word from the monitor.

    def action_for(self, kind: str) -> FaultAction:
        return self.actions.get(kind) or self.actions.get(
            kind.rstrip("0123456789"), FaultAction.LOG
        )


def names_slice(profile: str) -> bool:
    """Whether an entry of an instance group's `profile` is for MIG, and not for TensorRT."""
    return profile.upper().startswith(("MIG-", "MIG "))


def visible_among(devices: Sequence[Device], variable: str | None) -> tuple[Device, ...]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names no single device."""
    gpus = [device for device in devices if not device.parent]
    if variable is None:
        return tuple(gpus)
    chosen: list[Device] = []
    for entry in map(str.strip, variable.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            named = [device for device in devices if device.uuid.startswith(entry)]
        else:
            named = [gpu for gpu in gpus if f"{gpu.index:0{len(entry)}}" == entry]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return tuple(chosen)
