"""Looks at every GPU anew each time, and remembers those that it cannot see at present."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

import pynvml
from msgspec.structs import replace

from shoal.config.devices import GpuDevice
from shoal.config.server.settings import Settings
from shoal.ipc.messages.gpu_monitor import DeviceFault, DevicesListed
from shoal.ipc.reports.devices import DeviceReading
from shoal.workers.gpu_monitor.gauges import Gauges, read_memory
from shoal.workers.gpu_monitor.layout import describe, find_slices, instance_ids
from shoal.workers.gpu_monitor.nvml import LOST, Handle
from shoal.workers.gpu_monitor.symptoms import Symptoms

logger = logging.getLogger(__name__)


class Gpu:
    """A GPU and its slices, as last seen. It keeps its index, whatever becomes of the others."""

    def __init__(self, device: GpuDevice, symptoms: Symptoms) -> None:
        self.device = device
        self.symptoms = symptoms
        self.slices: dict[str, GpuDevice] = {}
        self.slice_ids: dict[str, tuple[int, int]] = {}
        self.handle: Handle | None = None  # None if the last survey could not read it.
        self.seen_s = time.monotonic()
        self._gauges = Gauges()

    def read(self, handle: Handle) -> dict[str, DeviceReading]:
        device = describe(handle, self.device)
        found, complete = find_slices(handle, device, self.slices)
        readings = {device.uuid: self._gauges.read(handle)}
        slices = {} if complete else dict(self.slices)
        ids = {}
        for one, own in found:
            readings[one.uuid] = read_memory(own)
            slices[one.uuid] = _sized(one, readings[one.uuid])
            if pair := instance_ids(own):
                ids[one.uuid] = pair
        self.symptoms.examine(handle, readings[device.uuid].temperature_celsius)
        self.symptoms.note("lost", False)
        self.device, self.slices = _sized(device, readings[device.uuid]), slices
        self.slice_ids = {uuid: i for uuid, i in (self.slice_ids | ids).items() if uuid in slices}
        self.handle, self.seen_s = handle, time.monotonic()
        return readings


class Surveyor:
    def __init__(self, settings: Settings, known: Sequence[GpuDevice] = ()) -> None:
        """`known` is what an earlier monitor saw: NVML will not name a GPU that is lost."""
        self.gpus: dict[str, Gpu] = {}
        self.faults: list[DeviceFault] = []  # For the caller to take.
        self.started = False
        self._settings = settings
        self._strangers: set[int] = set()
        for device in known:
            if device.parent:
                self.gpus[device.parent].slices[device.uuid] = device
            else:
                self.gpus[device.uuid] = self._new(device)

    @property
    def devices(self) -> list[GpuDevice]:
        gpus = sorted(self.gpus.values(), key=lambda gpu: gpu.device.index)
        return [device for gpu in gpus for device in (gpu.device, *gpu.slices.values())]

    def survey(self) -> DevicesListed:
        for gpu in self.gpus.values():
            gpu.handle = None
        try:
            if not self.started:
                pynvml.nvmlInit()
                self.started = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            doing = "cannot list the GPUs" if self.started else "cannot start"
            return DevicesListed(0, [], {}, f"NVML {doing}: {error}")
        readings, errors = self._read_all(count)
        if errors and not self.gpus:
            return DevicesListed(0, [], {}, f"NVML can read no GPU: {next(iter(errors.values()))}")
        for gpu in self.gpus.values():
            if gpu.handle is None:
                self._miss(gpu, errors.pop(gpu.device.index, None))
        for index in errors.keys() - self._strangers:
            logger.warning(
                "GPU %d is left out, since NVML cannot read it: %s", index, errors[index]
            )
        self._strangers = set(errors)
        return DevicesListed(0, self.devices, readings)

    def stop(self) -> None:
        """The next survey starts NVML again."""
        if self.started:
            self.started = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _read_all(self, count: int) -> tuple[dict[str, DeviceReading], dict[int, pynvml.NVMLError]]:
        readings: dict[str, DeviceReading] = {}
        errors = {}
        forbidden = 0  # CUDA does not count a GPU that this process may not open.
        for place in range(count):
            index, handle = place - forbidden, None
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(place)
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                gpu = self.gpus.get(uuid) or self._new(GpuDevice(uuid, self._free_index(index)))
                index = gpu.device.index
                readings |= gpu.read(handle)
                self.gpus[uuid] = gpu
            except pynvml.NVMLError as error:
                if handle is None and error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                    forbidden += 1
                else:
                    errors[index] = error
        return readings, errors

    def _miss(self, gpu: Gpu, error: pynvml.NVMLError | None) -> None:
        """A GPU that has left the bus often gives only "unknown error", but gives it for good."""
        overdue = time.monotonic() - gpu.seen_s > self._settings.gpu_timeout_secs
        if overdue or (error is not None and error.value in LOST):
            why = "it is no longer listed" if error is None else error
            gpu.symptoms.note("lost", True, f"NVML cannot reach it: {why}")

    def _free_index(self, wanted: int) -> int:
        taken = {gpu.device.index for gpu in self.gpus.values()}
        return max(taken) + 1 if wanted in taken else wanted

    def _new(self, device: GpuDevice) -> Gpu:
        return Gpu(device, Symptoms(device.uuid, self._settings.gpu_max_temperature, self.faults))


def _sized(device: GpuDevice, reading: DeviceReading) -> GpuDevice:
    return replace(device, memory_bytes=device.memory_bytes or reading.memory_total_bytes or 0)
