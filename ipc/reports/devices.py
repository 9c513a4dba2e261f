"""What the GPU monitor reads, and what the scheduler reports about each device."""

from msgspec import Struct

from shoal.config.devices import Device


class DeviceReading(Struct, frozen=True):
    """None is a value that NVML does not have for this device, or would not give."""

    utilization: float | None = None  # From 0 to 1.
    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    temperature_celsius: int | None = None


class PinnedInstance(Struct, frozen=True):
    """An instance on a device."""

    model: str
    version: int
    instance: str
    working: bool
    exclusive: bool


class DeviceReport(Struct, frozen=True):
    device: Device
    ordinal: int | None  # Its number in `gpus`, or its GPU's. None if the server does not see it.
    reading: DeviceReading  # Empty while the monitor is silent.
    quarantine: str  # Why it gets no batches, if so.
    faults: dict[str, int]  # By kind.
    pins: list[PinnedInstance]


class GpuReport(Struct, frozen=True):
    devices: list[DeviceReport] = []
    monitored: bool = False  # Whether the machine has NVML at all.
    problem: str = ""  # Why the readings are missing, if they are.
