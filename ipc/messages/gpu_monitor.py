"""Messages between the scheduler and the GPU monitor."""

from msgspec import field

from shoal.config.devices import Device
from shoal.ipc.messages.base import TaggedStruct
from shoal.ipc.reports.devices import DeviceReading


class ListDevices(TaggedStruct):
    """Look at the devices now. A monitor begins when it gets its first."""

    ticket: int
    known: list[Device] = field(
        default_factory=list
    )  # In the first: what earlier monitors saw. NVML names no lost GPU.


class DevicesListed(TaggedStruct):
    """Sent unasked too, with ticket 0, often enough to serve as a heartbeat."""

    ticket: int
    devices: list[Device]  # Each GPU and then its slices. A lost one stays, as it was last seen.
    readings: dict[str, DeviceReading]  # By UUID.
    problem: str = ""  # Why NVML cannot say. The rest then means nothing.


class DeviceFault(TaggedStruct):
    """One event, or the beginning of a lasting condition."""

    uuid: str
    kind: str  # Such as "xid79", "ecc" or "lost": see `shoal.config.server.gpu_faults`.
    text: str


class ProbeDevice(TaggedStruct):
    uuid: str


class DeviceProbed(TaggedStruct):
    uuid: str
    objection: str  # Empty if NVML finds nothing wrong, and a fresh process can compute on it.
    conclusive: bool = True  # Not if the device was merely full, or busy.
