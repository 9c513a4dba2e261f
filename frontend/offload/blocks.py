"""Blocks of a frontend's arena that are lent to a helper, or filled over several turns."""

import os
from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

from shoal.frontend.scheduler_client.segment_calls import descriptor_of
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.ipc.shm.arena import Block, MemoryFullError
from shoal.ipc.shm.blocks import OFFSET_MASK, aligned


class BlockRange(Struct, frozen=True):
    """Some bytes of a block of this frontend's arena."""

    block: Block
    start: int
    size_bytes: int

    @property
    def descriptor(self) -> int:
        """The descriptor of the block's segment, which stays open while this object exists."""
        return descriptor_of(self.block)

    @property
    def file_offset(self) -> int:
        return (self.block.id & OFFSET_MASK) + self.start

    @property
    def view(self) -> memoryview:
        return self.block.view[self.start : self.start + self.size_bytes]

    def reserve(self, part: slice) -> None:
        """Give a part of the range its pages, so that writing it through `view` cannot fail."""
        try:
            offset = self.file_offset + part.start
            os.posix_fallocate(self.descriptor, offset, part.stop - part.start)
        except OSError as error:
            raise MemoryFullError(f"shared memory is full: {error.strerror}") from None


class PackedBlock:
    """A new block with room for several parts, each aligned. It must be published or closed.

    A large block comes without its pages, because reserving them all would stall the loop. Fill it
    through its descriptor, or `reserve` each slice first. Then set `is_filled`.
    """

    def __init__(self, session: SchedulerSession, sizes_bytes: Sequence[int]) -> None:
        """Raises `MemoryFullError`."""
        *starts, self.size_bytes = accumulate(map(aligned, sizes_bytes), initial=0)
        block = session.allocate_unreserved(self.size_bytes)
        self.parts = [BlockRange(block, *one) for one in zip(starts, sizes_bytes, strict=True)]
        self.is_filled = False
        self._session = session
        self._block: Block | None = block

    def publish(self) -> int:
        """Pass ownership of the block to a request, and return the block's id."""
        block, self._block = self._block, None
        assert block is not None and self.is_filled
        return block.id

    def close(self) -> None:
        block, self._block = self._block, None
        if block is not None:
            (self._session.free if self.is_filled else self._session.free_unreserved)(block)
