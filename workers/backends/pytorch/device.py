"""Moves a batch's tensors to the model's device and back."""

import ctypes
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Final, Protocol

import torch

from shoal.config.model import InstanceSpec
from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import Array, datatype_of
from shoal.workers.backends.pytorch.tensors import TORCH_DTYPES, bytes_of
from shoal.workers.cuda.pinning import PinnedMemory

_log: Final = logging.getLogger(__name__)


class TorchDevice(Protocol):
    """Where a model runs, and how tensors get there and back."""

    @property
    def name(self) -> str | None:
        """The device to load the model on. None leaves the choice to the model (KIND_MODEL)."""

    def working(self) -> AbstractContextManager[None]:
        """Enclose a batch. After the block, even on an error, the device has finished its work."""

    def gather(self, pieces: Sequence[Array], device: str) -> Any:
        """Join the requests' arrays in a new tensor on `device`. The model may keep it."""

    def fetch(self, tensor: Any) -> Any:
        """Return the tensor in host memory. Read the result only after `working` has ended."""

    def close(self) -> None: ...


class CpuDevice:
    """The CPU, where every operation has finished by the time that it returns."""

    name = "cpu"

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def gather(self, pieces: Sequence[Array], device: str) -> Any:
        return _gather(pieces, device, None)

    def fetch(self, tensor: Any) -> Any:
        return tensor.cpu()

    def close(self) -> None:
        """Nothing is pinned for the CPU, so there is nothing to release."""


class CudaDevice:
    """One GPU with a stream of the worker's own, or several that a KIND_MODEL model manages."""

    def __init__(self, is_one_gpu: bool, cleans_cache: bool) -> None:
        self.name = "cuda:0" if is_one_gpu else None
        # A model that spans several GPUs orders its work by their default streams, so it gets no
        # stream of its own.
        self._stream = _blocking_stream() if is_one_gpu else None
        self._cleans_cache = cleans_cache
        self._pins = PinnedMemory(_register, _unregister)

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._wait()
        if self._cleans_cache:
            torch.cuda.empty_cache()

    def gather(self, pieces: Sequence[Array], device: str) -> Any:
        return _gather(pieces, device, None if self._stream is None else self._pins)

    def fetch(self, tensor: Any) -> Any:
        if not tensor.is_cuda:
            return tensor
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def close(self) -> None:
        self._pins.close()

    def _wait(self) -> None:
        streams = [self._stream]
        # Only the GPUs in use are waited for, because touching another would create a context on
        # it.
        if self._stream is None:
            used = filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))
            streams = [torch.cuda.current_stream(index) for index in used]
        for stream in streams:
            event = torch.cuda.Event(blocking=True)  # Waiting on the stream itself would spin.
            event.record(stream)
            event.synchronize()


def open_device(
    instance: InstanceSpec, cleans_cache: bool, cpu_fallback: bool = False
) -> TorchDevice:
    """Return the instance's device. If its GPU is unusable, only `cpu_fallback` allows the CPU."""
    if instance.kind != "GPU" and not instance.devices:
        return CpuDevice()
    if torch.cuda.is_available():
        return CudaDevice(instance.kind == "GPU", cleans_cache)
    reason = "finds no GPU" if torch.version.cuda else "was built without CUDA"
    problem = f"torch {torch.__version__} {reason}"
    if cpu_fallback:
        _log.warning("this instance runs on the CPU: %s", problem)
        return CpuDevice()
    raise ShoalError(
        f"this instance is to run on a GPU, but {problem}; install a build that suits the driver, "
        "or give --cpu-fallback=true to run it on the CPU",
        Code.UNAVAILABLE,
    )


def _gather(pieces: Sequence[Array], device: str, pins: PinnedMemory | None) -> Any:
    """Copy each piece straight to its place in one tensor.

    No buffer is kept between batches: on a GPU, torch's allocator hands out the last batch's
    memory again, unless the model has kept that tensor.
    """
    first = pieces[0]
    shape = first.shape if len(pieces) == 1 else (sum(map(len, pieces)), *first.shape[1:])
    tensor = torch.empty(shape, dtype=TORCH_DTYPES[datatype_of(first)], device=device)
    if not tensor.numel():
        return tensor
    memory = tensor.view(-1).view(torch.uint8)
    end = 0
    for piece in pieces:
        if piece.size:
            start, end = end, end + piece.nbytes
            if pins is not None:
                pins.pin(piece)
            memory[start:end].copy_(bytes_of(piece), non_blocking=True)
    return tensor


def _blocking_stream() -> Any:
    """Create a stream that is ordered with stream 0.

    torch's own streams are not, so they race with a custom operator that launches on stream 0.
    """
    handle = ctypes.c_void_p()
    _check(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return torch.cuda.ExternalStream(handle.value or 0)


def _register(address: int, size_bytes: int, flags: int) -> None:
    _check(torch.cuda.cudart().cudaHostRegister(address, size_bytes, flags))


def _unregister(address: int) -> None:
    _check(torch.cuda.cudart().cudaHostUnregister(address))


def _check(status: Any) -> None:
    if int(status):
        # The failure remains as CUDA's last error, and torch would raise it after the model's next
        # kernel launch. This launch uses it up.
        with suppress(RuntimeError):
            torch.ones(1, device="cuda:0")
        raise torch.cuda.CudaError(int(status))
