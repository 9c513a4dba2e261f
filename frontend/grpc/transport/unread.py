"""Charges a call's responses to --max-buffered-bytes, until its client has taken them."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Final

from shoal.frontend.buffers import ReplyAccount
from shoal.frontend.grpc.transport.carrier import Carrier

# A response counts as progressing while its connection is sending. But that traffic may belong to
# other calls, so one that has not moved for this long counts as stalled anyway.
_MAX_STILL_S: Final = 10.0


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

    def add(self, size_bytes: int) -> None:
        if not self._size_bytes:
            self.progressed_s = monotonic()
        super().add(size_bytes)

    def note_queued(self, size_bytes: int) -> None:
        """Charge a response that has been given to HTTP/2."""
        self._sizes.append(size_bytes)
        self._held_bytes += size_bytes
        self._unframed_bytes += size_bytes
        self.add(size_bytes)

    def take_written(self) -> int:
        """Refund the responses that have been written since the last call, and count them."""
        unframed_bytes = self._carrier.session.queued_bytes(self._stream)
        if unframed_bytes == self._unframed_bytes:
            return 0
        self._unframed_bytes, self.progressed_s = unframed_bytes, monotonic()
        sizes, count, before_bytes = self._sizes, 0, self._held_bytes
        while sizes and self._held_bytes - sizes[0] >= unframed_bytes:
            self._held_bytes -= sizes.popleft()
            count += 1
        self.remove(before_bytes - self._held_bytes)
        return count

    def waited_s(self) -> float:
        now_s = monotonic()
        waited_s = now_s - self.progressed_s
        if self._sizes and waited_s < _MAX_STILL_S:
            return min(waited_s, now_s - self._carrier.writer.written_s)
        return waited_s

    def drop(self) -> None:
        # The budget may be asking on behalf of this very call, which must not end under its caller.
        if self._on_drop is not None:
            asyncio.get_running_loop().call_soon(self._on_drop)

    def close(self) -> None:
        super().close()
        self._on_drop = None  # It would keep the call alive, in a cycle.
