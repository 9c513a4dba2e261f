"""A batch's way to the model's device and back. The CPU takes the same way as a GPU."""

import ctypes
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Final

import torch

from shoal.config.model import InstanceSpec
from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import Array, datatype_of
from shoal.workers.backends.pytorch.tensors import TORCH_DTYPES, bytes_of
from shoal.workers.cuda.pinning import Pins

_log: Final = logging.getLogger(__name__)


class Device:
    # Where to put the model. None leaves that to the model.
    name: str | None = "cpu"

    @contextmanager
    def working(self) -> Iterator[None]:
        """When this ends, however it ends, nothing reads the inputs or writes the outputs."""
        yield

    def gather(self, pieces: Sequence[Array], device: str) -> Any:
        """Copy each piece to its place in one tensor, which the model may change or keep.

        On a GPU, torch's allocator hands out the last batch's memory again, unless it was kept.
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
                self._pin(piece)
                memory[start:end].copy_(bytes_of(piece), non_blocking=True)
        return tensor

    def fetch(self, tensor: Any) -> Any:
        """The tensor in the CPU's memory. It may be read once `working` has ended."""
        return tensor.cpu()

    def close(self) -> None:
        pass

    def _pin(self, piece: Array) -> None:
        pass


class Cuda(Device):
    def __init__(self, is_one_gpu: bool, cleans_cache: bool) -> None:
        self.name = "cuda:0" if is_one_gpu else None
        # A model that spans GPUs orders its work between them by their default streams.
        self._stream = _blocking_stream() if is_one_gpu else None
        self._cleans_cache = cleans_cache
        self._pins = Pins(_register, _unregister)

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._wait()
        if self._cleans_cache:
            torch.cuda.empty_cache()

    def fetch(self, tensor: Any) -> Any:
        if not tensor.is_cuda:
            return tensor
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def close(self) -> None:
        self._pins.close()

    def _pin(self, piece: Array) -> None:
        if self._stream is not None:
            self._pins.pin(piece)

    def _wait(self) -> None:
        streams = [self._stream]
        if self._stream is None:  # To touch a GPU that the model does not use would cost a context.
            used = filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))
            streams = [torch.cuda.current_stream(index) for index in used]
        for stream in streams:
            event = torch.cuda.Event(blocking=True)  # To wait on the stream itself would spin.
            event.record(stream)
            event.synchronize()


def open_device(instance: InstanceSpec, cleans_cache: bool, cpu_fallback: bool = False) -> Device:
    if instance.kind != "GPU" and not instance.devices:
        return Device()
    if torch.cuda.is_available():
        return Cuda(instance.kind == "GPU", cleans_cache)
    reason = "finds no GPU" if torch.version.cuda else "was built without CUDA"
    problem = f"torch {torch.__version__} {reason}"
    if cpu_fallback:
        _log.warning("this instance runs on the CPU: %s", problem)
        return Device()
    raise ShoalError(
        f"this instance is to run on a GPU, but {problem}; install a build that suits the driver, "
        "or give --cpu-fallback=true to run it on the CPU",
        Code.UNAVAILABLE,
    )


def _blocking_stream() -> Any:
    """torch's own streams are non-blocking, and race a custom operator that uses stream 0."""
    handle = ctypes.c_void_p()
    _check(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return torch.cuda.ExternalStream(handle.value or 0)


def _register(address: int, size_bytes: int, flags: int) -> None:
    _check(torch.cuda.cudart().cudaHostRegister(address, size_bytes, flags))


def _unregister(address: int) -> None:
    _check(torch.cuda.cudart().cudaHostUnregister(address))


def _check(status: Any) -> None:
    if int(status):
        # The failure stays as CUDA's last error, which torch takes only after it launches a kernel.
        with suppress(RuntimeError):
            torch.ones(1, device="cuda:0")
        raise torch.cuda.CudaError(int(status))
