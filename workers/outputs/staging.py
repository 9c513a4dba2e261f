"""Copies large outputs into shared memory as soon as the model makes their response.

A Python model may reuse an array once it has made a response from it, so the values must be copied
at that moment. Copying them straight into the block that the reply will name saves a second copy.
"""

import os
from collections.abc import Collection

import numpy as np

from shoal.ipc.shm.arena import Block, MemoryFullError
from shoal.ipc.shm.tensors import Array
from shoal.workers.link import WorkerLink


class OutputStaging:
    """Keeps the running batch's staged blocks, until a reply claims them or the batch ends."""

    def __init__(self, link: WorkerLink, declared: Collection[str]) -> None:
        self.unclaimed: dict[int, tuple[Array, Block]] = {}  # By the `id` of the array.
        self._link = link
        self._pid = os.getpid()  # A model's forked child must not touch the arena.
        self._declared = declared

    def stage(self, name: str, array: Array) -> Array | None:
        """Return a copy of the output in a block of its own, or None if it cannot be staged."""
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
        """Take the block that holds `array`, if it was staged.

        The caller holds the link's lock, and must name the block in a message, or it will leak.
        """
        entry = self.unclaimed.pop(id(array), None)
        return None if entry is None else entry[1]

    def free_unclaimed(self) -> None:
        """Free the blocks that no reply used. The model must no longer be able to reach them."""
        with self._link.lock:
            while self.unclaimed:
                _, (_, block) = self.unclaimed.popitem()
                self._link.arena.free(block.id)
