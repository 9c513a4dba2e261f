"""The allocator for one process's shared memory.

Only the owner writes to an arena, and its free list is in the owner's private memory. Once a
message has referred to a block, the owner may free the block only when the scheduler says so.
"""

from bisect import bisect, bisect_left, insort
from typing import Final, Protocol

from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.ipc.shm.blocks import (
    ALIGNMENT_BYTES,
    MAX_SEGMENTS,
    MAX_SHARED_SEGMENT_BYTES,
    MIN_SEGMENT_BYTES,
    OFFSET_BITS,
    OFFSET_MASK,
    OVERSIZED_BYTES,
    PAGE_BYTES,
    aligned,
)

_MAX_SEARCHED_HOLES: Final = 32  # A search that passes this many holes builds an index by size.
_MAX_SPARES: Final = 1024


class MemoryFullError(ShoalError):
    """Shared memory cannot be had just now. The request fails with 503, and may be sent again."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Code.UNAVAILABLE)


class Segment(Struct, frozen=True):
    """A segment that this process owns, and a writable view of all of it."""

    id: int
    view: memoryview


class Block(Struct, gc=False):
    """An allocated part of a segment. `id` is what a `TensorRef` calls it."""

    id: int
    view: memoryview


class SegmentSource(Protocol):
    """Where an arena gets its segments, and returns them."""

    def create(self, size_bytes: int) -> Segment:
        """Raises `MemoryFullError`."""

    def retire(self, segment: Segment) -> None: ...


class _Holes:
    """The free ranges of one segment, in address order, never touching each other.

    There are usually only a few holes, and the lowest that fits is taken. But long-lived blocks,
    such as those of the response cache, can leave thousands. The holes are then indexed by size
    too, and the smallest that fits is taken.
    """

    def __init__(self, segment: Segment, oversized: bool) -> None:
        self.segment = segment
        self.oversized = oversized  # Whether the segment is for one large block at a time.
        self.size_bytes = self.free_bytes = len(segment.view)
        self.used_lately = True  # Whether anything was allocated here since the last trim.
        self._starts = [0]
        self._ends = [self.size_bytes]
        self._by_size: list[int] | None = None  # The index: each hole's `_rank`, ascending.

    @property
    def empty(self) -> bool:
        return self.free_bytes == self.size_bytes

    def take(self, size_bytes: int) -> int:
        """Allocate a range, and return its offset, or -1 if none fits. There must be some hole."""
        starts, ends = self._starts, self._ends
        index = 0
        if self._by_size is not None and (index := self._claim(self._by_size, size_bytes)) < 0:
            return -1
        while ends[index] - starts[index] < size_bytes:
            index += 1
            if index == len(starts):
                return -1
            if index == _MAX_SEARCHED_HOLES:
                self._by_size = sorted(map(_rank, starts, ends))
                return self.take(size_bytes)
        start = starts[index]
        if start + size_bytes < ends[index]:
            starts[index] = start + size_bytes
        else:
            del starts[index], ends[index]
        self.free_bytes -= size_bytes
        self.used_lately = True
        return start

    def give(self, start: int, size_bytes: int) -> None:
        """Free a range, and merge it with the holes that it touches."""
        starts, ends = self._starts, self._ends
        self.free_bytes += size_bytes
        end = start + size_bytes
        after = bisect(starts, start)
        joins_next = after < len(starts) and starts[after] == end
        if self._by_size is not None:
            self._index_freed(self._by_size, start, end, after)
        if after and ends[after - 1] == start:
            if joins_next:
                del starts[after], ends[after - 1]
            else:
                ends[after - 1] = end
        elif joins_next:
            starts[after] = start
        else:
            starts.insert(after, start)
            ends.insert(after, end)

    def _claim(self, by_size: list[int], size_bytes: int) -> int:
        """Choose the hole for a `take` and update the index. Return the hole's position, or -1."""
        place = bisect_left(by_size, size_bytes << OFFSET_BITS)
        if place == len(by_size):
            return -1
        start = by_size.pop(place) & OFFSET_MASK
        index = bisect_left(self._starts, start)
        if start + size_bytes < self._ends[index]:
            insort(by_size, _rank(start + size_bytes, self._ends[index]))
        return index

    def _index_freed(self, by_size: list[int], start: int, end: int, after: int) -> None:
        """Update the index for a `give`, or drop the index if few holes are left."""
        starts, ends = self._starts, self._ends
        if len(starts) < _MAX_SEARCHED_HOLES // 4:
            self._by_size = None
            return
        for index in range(max(after - 1, 0), min(after + 1, len(starts))):
            if ends[index] == start or starts[index] == end:
                del by_size[bisect_left(by_size, _rank(starts[index], ends[index]))]
                start, end = min(start, starts[index]), max(end, ends[index])
        insort(by_size, _rank(start, end))


def _rank(start: int, end: int) -> int:
    """Pack a hole into one integer that sorts by size, and then by address."""
    return (end - start) << OFFSET_BITS | start


class Arena:
    """Allocates blocks in this process's segments. It grows on demand, and shrinks on `trim`."""

    def __init__(self, source: SegmentSource) -> None:
        self._source = source
        self._segments: dict[int, _Holes] = {}
        self._sizes: dict[int, int] = {}  # The bytes that each block in use takes, by its id.
        # Small blocks tend to be wanted in one size, again and again. While that lasts, those that
        # are freed are kept as spares, and handed out again without a search.
        self._usual_bytes = -1
        self._usual: dict[int, Block] = {}  # The blocks of that size, in use or spare.
        self._spares: list[Block] = []

    def __len__(self) -> int:
        """The number of blocks in use."""
        return len(self._sizes)

    def allocate(self, size_bytes: int) -> Block:
        """Return a block of exactly this size, or raise `MemoryFullError` without waiting."""
        taken_bytes = (size_bytes + ALIGNMENT_BYTES - 1) & -ALIGNMENT_BYTES or ALIGNMENT_BYTES
        if size_bytes != self._usual_bytes:
            self._free_spares()
            self._usual_bytes = size_bytes
        elif self._spares:
            block = self._spares.pop()
            self._sizes[block.id] = taken_bytes
            return block
        if taken_bytes > OVERSIZED_BYTES:
            holes = self._whole_segment(taken_bytes)
            taken_bytes = holes.size_bytes
            offset = holes.take(taken_bytes)
        else:
            for holes in self._segments.values():
                fits = holes.free_bytes >= taken_bytes and not holes.oversized
                if fits and (offset := holes.take(taken_bytes)) >= 0:
                    break
            else:
                holes = self._grow(taken_bytes)
                offset = holes.take(taken_bytes)
        segment = holes.segment
        block = Block(
            segment.id << OFFSET_BITS | offset, segment.view[offset : offset + size_bytes]
        )
        self._sizes[block.id] = taken_bytes
        if size_bytes <= PAGE_BYTES and len(self._usual) < _MAX_SPARES:
            self._usual[block.id] = block
        return block

    def free(self, block: int) -> None:
        taken_bytes = self._sizes.pop(block)
        if block in self._usual:
            self._spares.append(self._usual[block])
        else:
            self._segments[block >> OFFSET_BITS].give(block & OFFSET_MASK, taken_bytes)

    def trim(self, urgent: bool) -> None:
        """Retire the empty segments: all if `urgent`, or else those unused since the last trim.

        A first segment of the smallest size stays, so light traffic never has to ask for one.
        """
        self._free_spares()
        for index, holes in enumerate(list(self._segments.values())):
            idle = holes.empty and (urgent or not holes.used_lately)
            holes.used_lately = False
            if idle and (index or holes.size_bytes > MIN_SEGMENT_BYTES):
                del self._segments[holes.segment.id]
                self._source.retire(holes.segment)

    def disown(self) -> None:
        """In a forked child: forget the segments without retiring them, as the parent owns them."""
        self._segments.clear()
        self._usual.clear()
        self._spares.clear()

    def _free_spares(self) -> None:
        self._usual.clear()
        while self._spares:
            spare = self._spares.pop()
            taken_bytes = aligned(len(spare.view)) or ALIGNMENT_BYTES
            self._segments[spare.id >> OFFSET_BITS].give(spare.id & OFFSET_MASK, taken_bytes)

    def _whole_segment(self, size_bytes: int) -> _Holes:
        """Find or create a segment for one oversized block, wasting at most half of it."""
        for holes in self._segments.values():
            if holes.oversized and holes.empty and size_bytes <= holes.size_bytes <= 2 * size_bytes:
                return holes
        return self._add(size_bytes, size_bytes)

    def _grow(self, size_bytes: int) -> _Holes:
        """Double the arena, with room for a few more blocks like this one."""
        held_bytes = sum(h.size_bytes for h in self._segments.values() if not h.oversized)
        wanted_bytes = max(MIN_SEGMENT_BYTES, held_bytes, 4 * size_bytes)
        wanted_bytes = min(wanted_bytes, MAX_SHARED_SEGMENT_BYTES)
        # Only three bodies with a 4 MiB tensor fit in 16 MiB, so the rest of it is left out.
        if (spare_bytes := wanted_bytes % size_bytes) > MAX_SHARED_SEGMENT_BYTES // 8:
            wanted_bytes -= spare_bytes
        return self._add(wanted_bytes, size_bytes)

    def _add(self, wanted_bytes: int, needed_bytes: int) -> _Holes:
        """Add a segment of the wanted size or, if memory is short, of just the needed size."""
        try:
            segment = self._create(wanted_bytes)
        except MemoryFullError:
            self.trim(urgent=True)
            segment = self._create(max(MIN_SEGMENT_BYTES, needed_bytes))
        holes = self._segments[segment.id] = _Holes(segment, needed_bytes > OVERSIZED_BYTES)
        return holes

    def _create(self, size_bytes: int) -> Segment:
        if len(self._segments) >= MAX_SEGMENTS:
            raise MemoryFullError(f"shared memory is full: {MAX_SEGMENTS} segments are in use")
        return self._source.create(aligned(size_bytes, PAGE_BYTES))
