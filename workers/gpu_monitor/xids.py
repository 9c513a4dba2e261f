"""Waits for Xid events, and finds the GPU or the slices that each is about."""

import ctypes
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final

import pynvml
from msgspec import Struct

from shoal.ipc.messages.gpu_monitor import DeviceFault
from shoal.workers.gpu_monitor.nvml import UNAVAILABLE, WHOLE, Handle
from shoal.workers.gpu_monitor.tracker import TrackedGpu

_log = logging.getLogger(__name__)

# The limit for one turn of the loop, so that a flood cannot stop the heartbeat.
MAX_EVENTS: Final = 256


class XidEvent(Struct, frozen=True):
    """An Xid error, as NVML reports it. Under MIG, the two instance ids identify the slice."""

    gpu: TrackedGpu
    number: int
    gpu_instance: int
    compute_instance: int

    def faults(self) -> list[DeviceFault]:
        """Return a fault for each device affected. There is none if the slice is not known yet."""
        gpu, ids = self.gpu, self.gpu.slice_ids
        uuids = [
            uuid
            for uuid, (gpu_instance, compute_instance) in ids.items()
            if gpu_instance == self.gpu_instance
            and (compute_instance == WHOLE or self.compute_instance in (compute_instance, WHOLE))
        ]
        whole = self.gpu_instance == WHOLE or not gpu.device.mig_enabled
        if whole or (not uuids and len(ids) < len(gpu.slices)):
            uuids = [gpu.device.uuid]
        return [DeviceFault(uuid, f"xid{self.number}", f"Xid {self.number}") for uuid in uuids]


class XidListener:
    """Keeps an NVML event set registered for every GPU that can be reached."""

    def __init__(self) -> None:
        self.broken = False  # Whether the last wait failed. Listing the devices may show why.
        self._set: Any = None
        self._watched: dict[str, tuple[object, ...]] = {}  # Each GPU's layout when it was added.
        # Keyed by the handle's address, because a lost GPU does not give its UUID.
        self._gpus: dict[int | None, TrackedGpu] = {}
        self._pending: list[XidEvent] = []
        self._warned: set[str] = set()

    def watch(self, gpus: Iterable[TrackedGpu]) -> None:
        """Listen to these GPUs. Call this each time that the devices have been listed.

        After any change, a new event set is registered before the old one is freed, so that no
        event is missed.
        """
        reachable = [gpu for gpu in gpus if gpu.handle is not None]
        if not self.broken and all(
            self._watched.get(gpu.device.uuid) == _layout(gpu) for gpu in reachable
        ):
            return
        try:
            fresh = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError as error:
            self._warn("any GPU", error)
            self.close()
            return
        watched = {gpu.device.uuid: _layout(gpu) for gpu in reachable if self._add(gpu, fresh)}
        self.close()
        self._set, self._watched = fresh, watched
        self._gpus = {_address(gpu.handle): gpu for gpu in reachable}

    def wait(self, limit_s: float) -> list[XidEvent]:
        """Return the events that have arrived, waiting up to `limit_s` for the first."""
        xids, self._pending = self._pending, []
        for _ in range(0 if self._set is None or self.broken else MAX_EVENTS):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._set, 0 if xids else int(limit_s * 1000))
            except pynvml.NVMLError as error:
                self.broken = error.value != pynvml.NVML_ERROR_TIMEOUT
                break
            limit_s = 0
            if gpu := self._gpu_of(event.device):
                xids.append(
                    XidEvent(gpu, event.eventData, event.gpuInstanceId, event.computeInstanceId)
                )
        return xids

    def close(self) -> None:
        """Free the event set. The events that it still holds are kept for the next `wait`."""
        self.broken = False
        if self._set is not None:
            self._pending = self.wait(0)
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._set)
        self._set, self._watched, self.broken = None, {}, False

    def _add(self, gpu: TrackedGpu, events: Any) -> bool:
        """Register the GPU for events. Return False if that failed but may succeed later."""
        try:
            pynvml.nvmlDeviceRegisterEvents(
                gpu.handle, pynvml.nvmlEventTypeXidCriticalError, events
            )
        except pynvml.NVMLError as error:
            self._warn(gpu.device.uuid, error)
            return error.value in UNAVAILABLE
        return True

    def _gpu_of(self, handle: Handle) -> TrackedGpu | None:
        try:
            uuid = pynvml.nvmlDeviceGetUUID(handle)
        except pynvml.NVMLError:
            return self._gpus.get(_address(handle))
        return next((gpu for gpu in self._gpus.values() if gpu.device.uuid == uuid), None)

    def _warn(self, subject: str, error: Exception) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            _log.warning("NVML does not report Xid errors for %s: %s", subject, error)


def _layout(gpu: TrackedGpu) -> tuple[object, ...]:
    return gpu.device.mig_enabled, tuple(gpu.slices), gpu.slice_ids


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
