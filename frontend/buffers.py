"""One frontend's budget for the memory that clients can make it buffer by being slow.

Two things count: request bodies that are still arriving, and replies that have not been read. When
the budget is full, room is made in this order, so that a client that reads promptly suffers last:

1. Clients that have stopped reading lose their replies, the longest silent first.
2. For a reply, whose model has already run, unfinished uploads are refused, the oldest first.
3. The new upload or reply is refused.

A large gRPC message waits for room instead of being refused: see `grpc/transport/admission.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter, itemgetter
from time import monotonic
from typing import Final, Protocol

from shoal.config.server.capacity import usable_memory_bytes
from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.ipc.reports.models import Refusal

DEFAULT_BYTES: Final = 1 << 30
SMALL_BYTES: Final = 64 << 10  # A reply up to this size is never refused.
STALLED_AFTER_S: Final = 0.25  # A client that has taken nothing for this long has stopped reading.
# A search for stalled readers visits every account. Its result is used for a millisecond for each
# of this many accounts, so that a burst of replies does not repeat it for each one.
_ACCOUNTS_PER_MS: Final = 64
NO_ROOM: Final = "too many large replies are waiting to be read (--max-buffered-bytes)"


class Uploader(Protocol):
    """An HTTP connection, or a gRPC call, on which a request's body may be arriving."""

    @property
    def waiting_since_s(self) -> float: ...

    def refuse_upload(self, error: Exception) -> None:
        """Fail the unfinished request with this error, and free what has arrived of it."""


class BufferBudget:
    """Counts the buffered bytes of all clients, and evicts slow clients when they do not fit."""

    def __init__(self, settings: Settings, on_refusal: Callable[[Refusal], None]) -> None:
        share_bytes = usable_memory_bytes() // (4 * settings.frontend_count())
        least_bytes = max(4 * settings.http_max_input_size, 2 * settings.grpc_max_input_size)
        usual_bytes = max(min(DEFAULT_BYTES, share_bytes), least_bytes)
        self.limit_bytes = settings.max_buffered_bytes or usual_bytes
        self.used_bytes = 0
        self.accounts: set[ReplyAccount] = set()  # Only the accounts that are not empty.
        self._stalled: dict[ReplyAccount, None] = {}  # From the last search, the longest wait last.
        self._next_search_s = 0.0
        self._uploaders: set[Uploader] = set()  # Connections that may have a body arriving.
        self._on_refusal = on_refusal

    def add_uploader(self, uploader: Uploader) -> None:
        self._uploaders.add(uploader)

    def remove_uploader(self, uploader: Uploader) -> None:
        self._uploaders.discard(uploader)

    def remove_account(self, account: "ReplyAccount") -> None:
        self.accounts.discard(account)
        self._stalled.pop(account, None)

    def charge_upload(self, size_bytes: int) -> None:
        """Count more bytes of a request's body, or raise if no room can be made for them."""
        if self.used_bytes + size_bytes > self.limit_bytes and not self.make_room(size_bytes):
            self.count_refusal()
            raise _too_many_uploads()
        self.used_bytes += size_bytes

    def refund_upload(self, size_bytes: int) -> None:
        self.used_bytes -= size_bytes

    def count_refusal(self) -> None:
        self._on_refusal(Refusal.UPLOADS)

    def make_room(self, size_bytes: int) -> bool:
        """Drop stalled readers if that is needed, and return whether this many bytes fit."""
        self.drop_stalled(size_bytes)
        return self._fits(size_bytes)

    def make_room_for_reply(self, size_bytes: int) -> bool:
        """Evict what is needed to fit a reply, and return whether the reply may be kept.

        A reply is admitted whenever the budget is not yet full, even if it then exceeds the limit.
        Otherwise a reply that is larger than the whole budget could never be sent.
        """
        if self.make_room(size_bytes):
            return True
        for uploader in sorted(self._uploaders, key=attrgetter("waiting_since_s")):
            if self._fits(size_bytes):
                break
            before_bytes = self.used_bytes
            uploader.refuse_upload(_too_many_uploads())
            if self.used_bytes < before_bytes:
                self.count_refusal()
        if self.used_bytes >= self.limit_bytes:
            self.count_refusal()
        return self.used_bytes < self.limit_bytes

    def drop_stalled(self, wanted_bytes: int) -> None:
        """Drop clients that have stopped reading, until this many bytes fit or none is left."""
        if self._fits(wanted_bytes):
            return
        if (now_s := monotonic()) >= self._next_search_s:
            self._next_search_s = now_s + len(self.accounts) // _ACCOUNTS_PER_MS / 1000
            waits = sorted(((one.waited_s(), one) for one in self.accounts), key=itemgetter(0))
            self._stalled = {one: None for waited_s, one in waits if waited_s >= STALLED_AFTER_S}
        while self._stalled and not self._fits(wanted_bytes):
            account, _ = self._stalled.popitem()
            if account.waited_s() >= STALLED_AFTER_S:  # It may have read since the search.
                self.count_refusal()
                account.drop()
                account.close()

    def _fits(self, size_bytes: int) -> bool:
        return self.used_bytes + size_bytes <= self.limit_bytes


class ReplyAccount(ABC):
    """Charges the unread replies of one HTTP connection, or one gRPC call, to the budget."""

    def __init__(self, budget: BufferBudget) -> None:
        self._budget = budget
        self._size_bytes = 0
        self._closed = False

    @abstractmethod
    def waited_s(self) -> float:
        """Return how long the client has gone without reading any of its replies."""

    @abstractmethod
    def drop(self) -> None:
        """Free the replies, and end the connection or the call so that the client finds out."""

    def has_room(self, size_bytes: int) -> bool:
        """Return whether one more reply may be kept. Other clients may be dropped to fit it."""
        return size_bytes <= SMALL_BYTES or self._budget.make_room_for_reply(size_bytes)

    def add(self, size_bytes: int) -> None:
        if size_bytes and not self._closed:
            budget = self._budget
            self._size_bytes += size_bytes
            budget.used_bytes += size_bytes
            budget.accounts.add(self)
            if self._size_bytes > SMALL_BYTES >= size_bytes:  # Small replies add up too.
                budget.drop_stalled(0)

    def remove(self, size_bytes: int) -> None:
        if not self._closed:
            self._size_bytes -= size_bytes
            self._budget.used_bytes -= size_bytes
            if not self._size_bytes:
                self._budget.remove_account(self)

    def close(self) -> None:
        """Refund the whole account, and ignore any later `add` or `remove`."""
        self.remove(self._size_bytes)
        self._closed = True


# The account of the connection whose request the current task serves. It is None under a stock ASGI
# server, which does not say how much it has buffered.
current_reply_account: Final[ContextVar[ReplyAccount | None]] = ContextVar("account", default=None)


def no_room_error() -> ShoalError:
    return ShoalError(f"the request ran, but its reply was dropped: {NO_ROOM}", Code.UNAVAILABLE)


def _too_many_uploads() -> ShoalError:
    message = "too many large requests are arriving at once (--max-buffered-bytes)"
    return ShoalError(message, Code.UNAVAILABLE)
