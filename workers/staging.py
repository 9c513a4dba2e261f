"""Large outputs that go into shared memory as soon as their response is made.

A Python model may reuse an array once it has made a response of it, so the values have to be copied
then. Copying them straight to the block that the reply will name saves copying them again.
"""

import os
from collections.abc import Collection

import numpy as np

from shoal.ipc.shm.arena import Block, MemoryFullError
from shoal.ipc.shm.tensors import Array
from shoal.workers.link import Link


class Staging:
    """Holds the blocks of one batch, until a reply claims them or the batch ends."""

    def __init__(self, link: Link, declared: Collection[str]) -> None:
        self.unclaimed: dict[int, tuple[Array, Block]] = {}  # By the `id` of the array.
        self._link = link
        self._pid = os.getpid()  # A model's forked child must not touch the arena.
        self._declared = declared

    def stage(self, name: str, array: Array) -> Array | None:
        """A copy of the output in a block of its own, or None if it is not to have one."""
        if name not in self._declared or array.dtype.kind in "OSUT" or os.getpid() != self._pid:
            return None
        with self._link.lock:
            try:
                block = self._link.arena.allocate(array.nbytes)
            except MemoryFullError:  # There may be room by the time that the batch ends.
                return None
            staged: Array = np.ndarray(array.shape, array.dtype, block.view)
            self.unclaimed[id(staged)] = staged, block
        staged[...] = array
        return staged

    def claim(self, array: Array) -> Block | None:
        """The block that holds `array`, which the caller must publish. Hold the link's lock."""
        entry = self.unclaimed.pop(id(array), None)
        return None if entry is None else entry[1]

    def free_unclaimed(self) -> None:
        """Call it once the model can no longer reach them."""
        with self._link.lock:
            while self.unclaimed:
                _, (_, block) = self.unclaimed.popitem()
                self._link.arena.free(block.id)
