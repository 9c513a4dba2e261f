"""Messages about segments of shared memory.

`ReserveSegment`, `OpenSegment` and `RetireSegment` go to the scheduler on the memory socket, and
the first two are each answered there by one `SegmentGrant`. The scheduler sends `TrimArena` and
`ForgetSegment` on the ordinary channel.
"""

from shoal.ipc.messages.base import TaggedStruct


class ReserveSegment(TaggedStruct):
    """Ask for room in `--shm-budget` for a new segment.

    A read-only descriptor of the still empty segment comes with it. The scheduler keeps that for
    readers, so the segment's blocks can outlive their writer.
    """

    size_bytes: int


class OpenSegment(TaggedStruct):
    """Ask for a read-only descriptor of another process's segment, in order to map it."""

    segment: int


class RetireSegment(TaggedStruct):
    """The segment's owner has no block left in it, and has given its pages back to the kernel."""

    segment: int


class SegmentGrant(TaggedStruct):
    """Answers `ReserveSegment` with the new segment's id, or `OpenSegment` with a descriptor."""

    segment: int
    refusal: str = ""  # Why there is no room for the segment. Empty if it was granted.


class TrimArena(TaggedStruct):
    """To a segment's owner: retire the segments that are empty and have not been used lately."""

    urgent: bool  # The budget is full, so retire every empty segment, however recently used.


class ForgetSegment(TaggedStruct):
    """To a segment's reader: no message will refer to this segment again, so unmap it."""

    segment: int


MemoryCall = ReserveSegment | OpenSegment | RetireSegment
