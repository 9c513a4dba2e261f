"""Charges a call's responses to --max-buffered-bytes, until its client has taken them."""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Final

from shoal.frontend.buffers import SMALL_BYTES, ReplyAccount
from shoal.frontend.grpc.transport.carrier import UNCOUNTED_BYTES, Carrier

# A response counts as progressing while any on its connection is. But one that has not moved for
# this long counts as stalled anyway.
_MAX_STILL_S: Final = 10.0
# A small response is never refused, unless its connection has more calls than this.
_FEW_CALLS: Final = 128


class UnreadResponses(ReplyAccount):
    """One call's account. `add` and `remove` are for responses that are not ready to be sent."""

    def __init__(self, carrier: Carrier, stream: int, on_drop: Callable[[], None]) -> None:
        super().__init__(carrier.resources.uploads.budget)
        self.progressed_s = 0.0  # When the client last took anything, or the account was empty.
        self._carrier = carrier
        self._stream = stream
        self._on_drop: Callable[[], None] | None = on_drop
        # The size of each response that HTTP/2 holds. It frees one only when all of it has gone.
        self._sizes: deque[int] = deque()
        self._held_bytes = 0
        self._unframed_bytes = 0
        self._offered = False  # Whether there has been a write since the first of them was queued.

    def has_room(self, size_bytes: int) -> bool:
        if size_bytes <= UNCOUNTED_BYTES:
            return True
        if size_bytes > SMALL_BYTES or len(self._carrier.session.streams) > _FEW_CALLS:
            return self._budget.make_room_for_reply(size_bytes)
        self._budget.drop_stalled(size_bytes)  # Each call has its own account, and they add up.
        return True

    def add(self, size_bytes: int) -> None:
        if not self._size_bytes:
            self.progressed_s = monotonic()
        super().add(size_bytes)

    def note_queued(self, size_bytes: int) -> None:
        """Charge a response that has been given to HTTP/2."""
        if not self._sizes:
            self._offered = False
        self._sizes.append(size_bytes)
        self._held_bytes += size_bytes
        self._unframed_bytes += size_bytes
        self.add(size_bytes)

    def take_written(self) -> int:
        """Refund the responses that have been written since the last call, and count them."""
        self._offered = True
        unframed_bytes = self._carrier.session.queued_bytes(self._stream)
        if unframed_bytes == self._unframed_bytes:
            return 0
        self._unframed_bytes, self.progressed_s = unframed_bytes, monotonic()
        if not self._closed:  # Or the responses may have gone with a reset.
            self._carrier.writer.progressed_s = self.progressed_s
        sizes, count, before_bytes = self._sizes, 0, self._held_bytes
        while sizes and self._held_bytes - sizes[0] >= unframed_bytes:
            self._held_bytes -= sizes.popleft()
            count += 1
        self.remove(before_bytes - self._held_bytes)
        return count

    def waited_s(self) -> float:
        writer = self._carrier.writer
        if self._sizes and not self._offered and not writer.blocked:
            return 0  # The delay is this process's, and not the client's.
        waited_s = monotonic() - self.progressed_s
        if self._sizes and waited_s < _MAX_STILL_S:
            return min(waited_s, writer.waited_s())
        return waited_s

    def drop(self) -> None:
        # The budget may be asking on behalf of this very call, which must not end under its caller.
        if self._on_drop is not None:
            self._carrier.defer(self._on_drop)

    def close(self) -> None:
        super().close()
        self._on_drop = None  # It would keep the call alive, in a cycle.
