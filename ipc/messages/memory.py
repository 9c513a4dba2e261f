"""Messages about segments of shared memory.

`ReserveSegment` and `OpenSegment` are calls on the memory socket, each answered by one
`SegmentGrant`. The scheduler sends `TrimArena` and `ForgetSegment` on the ordinary channel.
"""

from shoal.ipc.messages.base import TaggedStruct


class ReserveSegment(TaggedStruct):
    """Ask for room in the budget, with a read-only descriptor of the still empty segment."""

    size_bytes: int


class OpenSegment(TaggedStruct):
    segment: int


class RetireSegment(TaggedStruct):
    """The owner has no block left in this segment, and has emptied it."""

    segment: int


class SegmentGrant(TaggedStruct):
    segment: int  # Comes with a descriptor if it answers `OpenSegment`.
    refusal: str = ""


class TrimArena(TaggedStruct):
    urgent: bool


class ForgetSegment(TaggedStruct):
    """No block of this segment will be named again: unmap it."""

    segment: int


MemoryCall = ReserveSegment | OpenSegment | RetireSegment
