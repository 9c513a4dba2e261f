"""One frontend's budget for the memory that clients can make it hold by being slow.

Two things count: request bodies that are still arriving, and replies that have not been read. When
the budget is full, room is made in this order, so that a client that reads promptly suffers last:

1. Clients that have stopped reading lose their replies, the longest silent first.
2. For a reply, whose model has already run, unfinished uploads are refused, the oldest first.
3. The newcomer is refused.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter, itemgetter
from typing import Final, Protocol

from shoal.config.server.capacity import usable_memory_bytes
from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.ipc.reports.models import Refusal

DEFAULT_BYTES: Final = 1 << 30
SMALL_BYTES: Final = 64 << 10  # A reply up to this size is never refused.
STALLED_AFTER_S: Final = 0.25  # A client that has taken nothing for this long has stopped reading.
NO_ROOM: Final = "too many large replies are waiting to be read (--max-buffered-bytes)"


class Uploader(Protocol):
    @property
    def waiting_since_s(self) -> float: ...

    def refuse_upload(self, error: Exception) -> None: ...


class BufferBudget:
    def __init__(self, settings: Settings, on_refusal: Callable[[Refusal], None]) -> None:
        share_bytes = usable_memory_bytes() // (4 * settings.frontend_count())
        usual_bytes = max(min(DEFAULT_BYTES, share_bytes), 4 * settings.http_max_input_size)
        self.limit_bytes = settings.max_buffered_bytes or usual_bytes
        self.used_bytes = 0
        self.holdings: set[Holding] = set()  # Those that are not empty.
        self.uploaders: set[Uploader] = set()  # Connections that may have a body arriving.
        self._on_refusal = on_refusal

    def charge_upload(self, size_bytes: int) -> None:
        if not self._fits(size_bytes):
            self.drop_stalled(size_bytes)
            if not self._fits(size_bytes):
                self._on_refusal(Refusal.UPLOADS)
                raise _too_many_uploads()
        self.used_bytes += size_bytes

    def make_room_for_reply(self, size_bytes: int) -> bool:
        """The last reply to be let in may pass the limit, so that none is too large to be sent."""
        self.drop_stalled(size_bytes)
        if self._fits(size_bytes):
            return True
        for uploader in sorted(self.uploaders, key=attrgetter("waiting_since_s")):
            if self._fits(size_bytes):
                break
            before_bytes = self.used_bytes
            uploader.refuse_upload(_too_many_uploads())
            if self.used_bytes < before_bytes:
                self._on_refusal(Refusal.UPLOADS)
        if self.used_bytes >= self.limit_bytes:
            self._on_refusal(Refusal.UPLOADS)
        return self.used_bytes < self.limit_bytes

    def drop_stalled(self, wanted_bytes: int) -> None:
        """As few as will leave that much room, or else all of them."""
        if self._fits(wanted_bytes):
            return
        waits = [(holding.waited_s(), holding) for holding in self.holdings]
        for waited_s, holding in sorted(waits, key=itemgetter(0), reverse=True):
            if waited_s < STALLED_AFTER_S or self._fits(wanted_bytes):
                break
            self._on_refusal(Refusal.UPLOADS)
            holding.drop()
            holding.close()

    def _fits(self, size_bytes: int) -> bool:
        return self.used_bytes + size_bytes <= self.limit_bytes


class Holding(ABC):
    """The unread replies of one HTTP connection, or of one gRPC call."""

    def __init__(self, budget: BufferBudget) -> None:
        self._budget = budget
        self._size_bytes = 0
        self._closed = False

    @abstractmethod
    def waited_s(self) -> float:
        """For how long the client has taken none of them."""

    @abstractmethod
    def drop(self) -> None:
        """Free them, and end the connection or the call, so that the client knows."""

    def has_room(self, size_bytes: int) -> bool:
        """Whether a further reply may be kept. Other clients may be dropped to make it so."""
        return size_bytes <= SMALL_BYTES or self._budget.make_room_for_reply(size_bytes)

    def add(self, size_bytes: int) -> None:
        if size_bytes and not self._closed:
            budget = self._budget
            self._size_bytes += size_bytes
            budget.used_bytes += size_bytes
            budget.holdings.add(self)
            if self._size_bytes > SMALL_BYTES >= size_bytes:  # Small replies add up too.
                budget.drop_stalled(0)

    def remove(self, size_bytes: int) -> None:
        if not self._closed:
            self._size_bytes -= size_bytes
            self._budget.used_bytes -= size_bytes
            if not self._size_bytes:
                self._budget.holdings.discard(self)

    def close(self) -> None:
        """Gives everything back. Nothing that is added or removed later counts."""
        self.remove(self._size_bytes)
        self._closed = True


# That of the connection whose request this task serves. `--http-worker=asgi` has none.
current_holding: Final[ContextVar[Holding | None]] = ContextVar("holding", default=None)


def no_room_error() -> ShoalError:
    return ShoalError(f"the request ran, but its reply was dropped: {NO_ROOM}", Code.UNAVAILABLE)


def _too_many_uploads() -> ShoalError:
    message = "too many large requests are arriving at once (--max-buffered-bytes)"
    return ShoalError(message, Code.UNAVAILABLE)
