"""The only record of which blocks may still be read.

A block is held once for each tensor or piece in it that a queued request, a running batch, an
unacknowledged reply, a sequence or the cache refers to. Its owner hears that it is free when the
last hold ends.

- Add the next hold before dropping the last.
- A process's hold ends on its acknowledgement or its confirmed exit, and on nothing else.
"""

from collections import defaultdict
from collections.abc import Iterable

from shoal.ipc.messages.inference import TensorPiece, TensorRef
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.ipc.shm.pieces import blocks_of
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.memory.segments import Segments
from shoal.scheduler.core.outbox import Outbox


class Ledger:
    def __init__(self, segments: Segments, outbox: Outbox) -> None:
        self._segments = segments
        self._records = segments.records
        self._outbox = outbox
        self._holds: dict[int, int] = {}
        # The holds that end on a peer's word.
        self._loans: defaultdict[Peer, dict[int, int]] = defaultdict(dict)

    def __len__(self) -> int:
        """The number of blocks held."""
        return len(self._holds)

    def hold(self, tensors: Iterable[TensorRef | TensorPiece]) -> None:
        holds = self._holds
        for tensor in tensors:
            block = tensor.block
            if block in holds:
                holds[block] += 1
            elif block:
                holds[block] = 1
                self._records[block >> OFFSET_BITS].held_blocks += 1
            else:
                assert isinstance(tensor, TensorRef) and tensor.pieces is not None
                self.hold(tensor.pieces)

    def release(self, tensors: Iterable[TensorRef]) -> None:
        self._drop(blocks_of(tensors))

    def discard(self, tensors: list[TensorRef]) -> None:
        """Free what was published but will never be read."""
        self.hold(tensors)
        self.release(tensors)

    def lend(self, peer: Peer, tensors: list[TensorRef]) -> None:
        """Hold the tensors until `peer` acknowledges them, or exits."""
        self.hold(tensors)
        loans = self._loans[peer]
        for tensor in tensors:
            for block in (tensor.block,) if tensor.pieces is None else blocks_of([tensor]):
                loans[block] = loans[block] + 1 if block in loans else 1

    def acknowledge(self, peer: Peer, blocks: list[int]) -> None:
        loans = self._loans[peer]
        for block in blocks:
            if remaining := loans.pop(block) - 1:
                loans[block] = remaining
        self._drop(blocks)

    def peer_exited(self, peer: Peer) -> None:
        for block, count in self._loans.pop(peer, {}).items():
            self._drop([block] * count)
        self._segments.peer_exited(peer)

    def _drop(self, blocks: Iterable[int]) -> None:
        holds, records, frees = self._holds, self._records, self._outbox.frees
        for block in blocks:
            if remaining := holds.pop(block) - 1:
                holds[block] = remaining
                continue
            record = records[block >> OFFSET_BITS]
            record.held_blocks -= 1
            if record.owner is not None:
                frees[record.owner].append(block)
            elif not record.held_blocks:
                self._segments.close(block >> OFFSET_BITS)
