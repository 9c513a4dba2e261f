"""Copies a batch to the GPU and back, on one stream, through buffers that are reused.

    transfers = Transfers(CudaRuntime())
    with transfers:  # Once for each `execute`.
        for name, pieces in joiner.pieces(inputs).items():
            address, shape = transfers.upload(name, pieces)
        ...  # Enqueue the model on `transfers.stream`, with outputs at `transfers.reserve(...)`.
        array = transfers.download(address, shape, dtype)
    # Only here, or after `synchronize`, does the array hold its values.

Leaving the block waits for the stream, after an error too: the inputs' memory is then reused.
A downloaded array keeps its values until the block is next entered. Buffers only grow.
"""

import math
import mmap
from collections.abc import Hashable, Sequence
from types import TracebackType
from typing import Any, Final

import numpy as np

from shoal.config.model import Shape
from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import Array
from shoal.workers.cuda.pinning import PinnedMemory
from shoal.workers.cuda.runtime import CudaError, CudaRuntime, Priority

ALIGNMENT_BYTES: Final = 256
_MIN_HOST_BYTES: Final = 1 << 16


class Transfers:
    """One instance's stream, device buffers and pinned host buffer."""

    def __init__(self, cuda: CudaRuntime, priority: Priority = "default") -> None:
        self.cuda = cuda
        self.stream = cuda.create_stream(priority)
        self._pins = PinnedMemory(cuda.register, cuda.unregister)
        self._buffers: dict[Hashable, tuple[int, int]] = {}  # The address and size of each.
        self._sources: list[Array] = []  # Arrays that the stream may still be reading.
        # Downloads go into the last of these. The others have been outgrown, but may still hold the
        # current batch's outputs.
        self._host: list[mmap.mmap] = []
        self._host_used_bytes = 0

    def __enter__(self) -> None:
        while len(self._host) > 1:
            # The buffer is unmapped when the last array in it goes.
            self._pins.remove(self._host.pop(0))
        self._host_used_bytes = 0

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.synchronize()
        except CudaError:
            if error is None:  # Otherwise the first error says more.
                raise

    def synchronize(self) -> None:
        try:
            self.cuda.synchronize(self.stream)
        finally:
            self._sources.clear()

    def reserve(self, key: Hashable, size_bytes: int) -> int:
        """Return the address of the device buffer called `key`, which is never null.

        The address is the same as last time unless the buffer has to grow, which loses its content.
        """
        address, had_bytes = self._buffers.get(key, (0, 0))
        if address and size_bytes <= had_bytes:
            return address
        if address:
            self.synchronize()
            del self._buffers[key]
            self.cuda.free(address)
        # A buffer grows by at least half, so that slowly rising sizes cost few allocations.
        needed_bytes, roomy_bytes = _aligned(size_bytes or 1), _aligned(had_bytes * 3 // 2)
        try:
            size_bytes = max(needed_bytes, roomy_bytes)
            address = self.cuda.allocate(size_bytes)
        except CudaError:
            if roomy_bytes <= needed_bytes:
                raise
            size_bytes = needed_bytes
            address = self.cuda.allocate(size_bytes)
        self._buffers[key] = address, size_bytes
        return address

    def upload(self, key: Hashable, pieces: Sequence[Array]) -> tuple[int, Shape]:
        """Join numeric arrays along axis 0 in the buffer `key`. Return its address and shape."""
        first = pieces[0]
        shape: Shape = first.shape
        if len(pieces) > 1:
            if any(one.shape[1:] != shape[1:] or one.dtype != first.dtype for one in pieces):
                unlike = ", ".join(f"{one.dtype} {list(one.shape)}" for one in pieces)
                raise ShoalError(f"{key!r} cannot be joined from {unlike}", Code.INTERNAL)
            shape = (sum(map(len, pieces)), *shape[1:])
        address = place = self.reserve(key, math.prod(shape) * first.itemsize)
        for piece in pieces:
            if piece.size:
                source = np.ascontiguousarray(piece)
                self._pins.pin(source)
                self._sources.append(source)
                self.cuda.copy_to_device(place, source.ctypes.data, source.nbytes, self.stream)
                place += source.nbytes
        return address, shape

    def download(self, address: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Start a copy to the host. The array has its values once the stream is synchronised."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if not size_bytes:
            return np.empty(shape, dtype)
        room_bytes = len(self._host[-1]) if self._host else 0
        if self._host_used_bytes + size_bytes > room_bytes:
            wanted_bytes = max(room_bytes + max(size_bytes, room_bytes // 2), _MIN_HOST_BYTES)
            self._host.append(mmap.mmap(-1, _aligned(wanted_bytes), mmap.MAP_PRIVATE))
            self._pins.add(self._host[-1])
            self._host_used_bytes = 0
        array: Array = np.ndarray(shape, dtype, self._host[-1], self._host_used_bytes)
        self._host_used_bytes += _aligned(size_bytes)
        self.cuda.copy_to_host(array.ctypes.data, address, size_bytes, self.stream)
        return array

    def close(self) -> None:
        self.synchronize()
        self._pins.close()
        self._host.clear()
        while self._buffers:
            _, (address, _) = self._buffers.popitem()
            self.cuda.free(address)
        self.cuda.destroy_stream(self.stream)


def _aligned(size_bytes: int) -> int:
    return (size_bytes + ALIGNMENT_BYTES - 1) & -ALIGNMENT_BYTES
