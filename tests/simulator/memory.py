"""Shared memory made of bytearrays, in which every misuse shows.

Each tensor is filled with a *stamp*, a short text that says which request or response it is for. A
block is overwritten the moment that it is freed, and readers check the stamp at the last moment
that they could read it. So a block that is freed too early is caught even if nothing happens to be
allocated there in time.
"""

from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.messages.memory import OpenSegment, ReserveSegment, RetireSegment
from shoal.ipc.shm.arena import Arena, MemoryFullError, Segment
from shoal.ipc.shm.blocks import OFFSET_BITS, OFFSET_MASK, aligned
from tests.simulator.timeline import require

_MAX_STAMP_BYTES = 24


def content(stamp, size_bytes):
    text = stamp.encode() + b";"
    return (text * (size_bytes // len(text) + 1))[:size_bytes]


class Memory:
    """One process's arena and mappings, for one connection to the scheduler."""

    def __init__(self, world, connection):
        self.arena = Arena(self)
        self.connection = connection
        self.written = {}  # The blocks in use, by id.
        self.mapped = {}  # The segments that it has opened for reading, by id.
        self._world = world

    def write(self, stamp, shapes):
        """Put a tensor of each name and shape into one block, and return their references."""
        tensors, end = [], 0
        for name, (rows, length) in shapes.items():
            tensors.append(TensorRef(name, "UINT8", (rows, length), 0, aligned(end), rows * length))
            end = aligned(end) + rows * length
        block = self.arena.allocate(end)
        self.written[block.id] = block.view
        for tensor in tensors:
            tensor.block, tensor.block_bytes = block.id, len(block.view)
            data = self._content(stamp, tensor)
            block.view[tensor.offset : tensor.offset + tensor.size_bytes] = data
        return tensors

    def check(self, stamp, tensors):
        for tensor in tensors:
            expected = self._content(stamp, tensor)
            require(self._bytes(tensor) == expected, f"a block was reused while readable: {stamp}")

    def read(self, tensor):
        """Return the stamp and the name that a tensor was written with."""
        data = self._bytes(tensor)
        text = data[:_MAX_STAMP_BYTES].partition(b";")[0].decode()
        require(data == content(text, len(data)), "a block was reused while readable")
        return text

    def free(self, block):
        require(block in self.written, "a block was freed twice")
        view = self.written.pop(block)
        view[:] = bytes(len(view))
        self.arena.free(block)

    def forget(self, segment):
        self.mapped.pop(segment, None)

    def _content(self, stamp, tensor):
        return content(f"{stamp} {tensor.name}", tensor.size_bytes)

    def _bytes(self, tensor):
        segment = tensor.block >> OFFSET_BITS
        if segment not in self.mapped:
            self.connection.call(OpenSegment(segment))
            self.mapped[segment] = self.connection.scheduler.segments[segment]
        start = (tensor.block & OFFSET_MASK) + tensor.offset
        return self.mapped[segment][start : start + tensor.size_bytes]

    # The arena's `SegmentSource`.

    def create(self, size_bytes):
        grant = self.connection.call(ReserveSegment(size_bytes))
        if grant.refusal:
            raise MemoryFullError(grant.refusal)
        if self._world.timeline.chance(self._world.faults.full_device):
            self.connection.call(RetireSegment(grant.segment))
            raise MemoryFullError("shared memory is full: no room in /dev/shm")
        return Segment(grant.segment, memoryview(self.connection.scheduler.segments[grant.segment]))

    def retire(self, segment):
        segment.view[:] = bytes(len(segment.view))
        self.connection.call(RetireSegment(segment.id))
