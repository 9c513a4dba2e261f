"""The only record of which blocks of shared memory may still be read.

A block has one *hold* for each tensor or piece in it that a queued request, a running batch, an
unacknowledged reply, a sequence or the cache refers to. When the last hold ends, the block's owner
is told that it is free. A *loan* is a hold on behalf of another process.

Callers must keep two rules:

- When a tensor changes hands, add the new hold before releasing the old one.
- A loan ends when the process acknowledges it or is known to have exited, and on nothing else.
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
    """Counts the holds on each block.

    Every tensor of every request passes through here. To save calls, the ledger itself updates
    `SegmentRecord.held_blocks` and appends to `Outbox.frees`.
    """

    def __init__(self, segments: Segments, outbox: Outbox) -> None:
        self._segments = segments
        self._records = segments.records
        self._outbox = outbox
        self._holds: dict[int, int] = {}  # The number of holds on each block that has any.
        # How many of those holds are each peer's loans, by block.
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
            else:  # Block 0 marks a tensor that consists of pieces, each in a block of its own.
                assert isinstance(tensor, TensorRef) and tensor.pieces is not None
                self.hold(tensor.pieces)

    def release(self, tensors: Iterable[TensorRef]) -> None:
        self._drop(blocks_of(tensors))

    def discard(self, tensors: list[TensorRef]) -> None:
        """Free tensors that a peer has sent and nobody will read, unless they have other holds."""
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
        """End one of the peer's loans for each entry in `blocks`."""
        loans = self._loans[peer]
        for block in blocks:
            if remaining := loans.pop(block) - 1:
                loans[block] = remaining
        self._drop(blocks)

    def peer_exited(self, peer: Peer) -> None:
        """End all of the peer's loans, and close those of its segments that nobody will read."""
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
