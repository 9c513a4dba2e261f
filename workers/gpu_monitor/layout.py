"""Reads what a GPU is, and how MIG has sliced it."""

import math
import os
import re
from typing import Final

import pynvml
from msgspec.structs import replace

from shoal.config.devices import MIG_PROFILE_PATTERN, GpuDevice
from shoal.workers.gpu_monitor.gauges import read_memory
from shoal.workers.gpu_monitor.nvml import LOST, UNAVAILABLE, WHOLE, Handle, if_available, optional

_WORD_BITS: Final = 64
_GIB: Final = 1 << 30
_NO_SLICE: Final = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT, *UNAVAILABLE)


def describe(handle: Handle, known: GpuDevice) -> GpuDevice:
    """Return `known` brought up to date.

    A fact that cannot change is read only until it is known.
    """
    modes = if_available(pynvml.nvmlDeviceGetMigMode, handle)
    return replace(
        known,
        name=known.name or optional(pynvml.nvmlDeviceGetName, handle) or "",
        capability=known.capability or _capability(handle),
        cores=known.cores or _cores(handle),
        mig_enabled=modes is not None and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
    )


def find_slices(
    handle: Handle, gpu: GpuDevice, known: dict[str, GpuDevice]
) -> tuple[list[tuple[GpuDevice, Handle]], bool]:
    """Return the GPU's slices that could be read, and whether that is certainly all of them."""
    found, complete = [], True
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle) if gpu.mig_enabled else 0):
        own = None
        try:
            own = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            uuid = pynvml.nvmlDeviceGetUUID(own)
            found.append((known.get(uuid) or _describe_slice(own, uuid, handle, gpu), own))
        except pynvml.NVMLError as error:
            if error.value in LOST:
                raise
            complete &= own is None and error.value in _NO_SLICE
    return found, complete


def instance_ids(handle: Handle) -> tuple[int, int] | None:
    """Return a slice's GPU instance id and compute instance id, by which Xid events name it."""
    gpu_instance = optional(pynvml.nvmlDeviceGetGpuInstanceId, handle)
    compute_instance = optional(pynvml.nvmlDeviceGetComputeInstanceId, handle)
    return (
        None
        if gpu_instance is None
        else (gpu_instance, WHOLE if compute_instance is None else compute_instance)
    )


def _describe_slice(handle: Handle, uuid: str, parent: Handle, gpu: GpuDevice) -> GpuDevice:
    # A slice is described only once, so a temporary error must raise, and not leave it without a
    # profile.
    name = if_available(pynvml.nvmlDeviceGetName, handle) or gpu.name
    # The name is like "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
    named = re.search(MIG_PROFILE_PATTERN, name.lower())
    profile = named[0] if named else _measured_profile(handle, parent)
    return GpuDevice(uuid, gpu.index, name, gpu.capability, 0, gpu.cores, False, gpu.uuid, profile)


def _measured_profile(handle: Handle, parent: Handle) -> str:
    """Work out a slice's profile, such as "1g.10gb", from its size.

    A profile's name counts whole eighths of the GPU's memory, including what the driver reserves.
    """
    sizes = if_available(pynvml.nvmlDeviceGetAttributes, handle)
    if sizes is None:
        return ""
    gib = sizes.memorySizeMB / 1024
    if total_bytes := read_memory(parent).memory_total_bytes:
        eighth_gib = math.ceil(total_bytes / _GIB) / 8
        gib = math.ceil(gib / eighth_gib) * eighth_gib
    gpu_slices, compute_slices = sizes.gpuInstanceSliceCount, sizes.computeInstanceSliceCount
    prefix = f"{compute_slices}c." if 0 < compute_slices < gpu_slices else ""
    return f"{prefix}{gpu_slices}g.{math.ceil(gib)}gb"


def _capability(handle: Handle) -> str:
    parts = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    return ".".join(map(str, parts or ()))


def _cores(handle: Handle) -> tuple[int, ...]:
    """Return the CPU cores that are nearest to the GPU."""
    count = -(-os.sysconf("SC_NPROCESSORS_CONF") // _WORD_BITS)
    words = optional(pynvml.nvmlDeviceGetCpuAffinity, handle, count) or ()
    return tuple(
        index * _WORD_BITS + bit
        for index, word in enumerate(words)
        for bit in range(_WORD_BITS)
        if word >> bit & 1
    )
