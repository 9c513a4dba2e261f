"""Writes a connection's frames to its socket, once in a turn of the loop."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any, Final

from shoal.frontend.buffers import BufferBudget
from shoal.frontend.grpc.transport.http2 import Http2Session
from shoal.frontend.sockets.transports import ConnectionReplyAccount

# Framing copies responses, so they are framed in pieces, as the socket takes them.
_PIECE_BYTES: Final = 256 << 10
_PIECES_PER_TURN: Final = 16


class FrameWriter:
    """Moves a session's output to the transport, and stops while the client is not reading."""

    def __init__(
        self,
        session: Http2Session[Any],
        transport: asyncio.Transport,
        budget: BufferBudget,
        after_write: Callable[[], None],
    ) -> None:
        self.transport = transport
        self.blocked = False  # Whether the transport's buffer is full.
        self.written_s = monotonic()  # When anything was last written.
        self.progressed_s = 0.0  # When the client last took some of a response that is charged.
        self.sent_data = False  # Set whenever a response makes progress, for `KeepAlive` to clear.
        # Each is called after every write, until it returns False.
        self.watchers: dict[Callable[[], bool], None] = {}
        self.stopped = False  # Whether the connection is over.
        self._after_write = after_write
        self._session = session
        self._budget = budget
        self._account = ConnectionReplyAccount(budget, transport)
        self._charged_bytes = 0
        self._call_soon = asyncio.get_running_loop().call_soon
        self._scheduled = False

    def write_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._call_soon(self._write_scheduled)

    def write(self) -> None:
        session, transport = self._session, self.transport
        if self.blocked or self.stopped or transport.is_closing():
            return
        if session.queued_bytes():
            self.sent_data = True
        pieces = 0
        while data := session.take_output(_PIECE_BYTES):
            self.written_s = monotonic()
            transport.write(data)
            if len(data) < _PIECE_BYTES or self.blocked or transport.is_closing():
                break
            if (pieces := pieces + 1) == _PIECES_PER_TURN:
                self.write_soon()
                break
        if self.watchers:
            for watcher in list(self.watchers):
                if not watcher():
                    self.watchers.pop(watcher, None)
        self._after_write()

    def waited_s(self) -> float:
        """Return how long the client has gone without taking any response, on any of its calls."""
        if self.blocked:  # The transport resumes only after megabytes, so ask the kernel.
            return self._account.waited_s()
        return monotonic() - self.progressed_s

    def pause(self) -> None:
        self.blocked = True
        # The transport keeps the whole of a piece until the last of it has been sent.
        self._charged_bytes = self.transport.get_write_buffer_size() + _PIECE_BYTES
        self._account.add(self._charged_bytes)
        self._budget.drop_stalled(0)

    def resume(self) -> None:
        self.blocked = False
        self._account.remove(self._charged_bytes)
        self.write_soon()

    def stop(self) -> None:
        """Write nothing more. This also breaks the reference cycles through the callbacks."""
        self.stopped = True
        self._after_write = lambda: None
        self.watchers.clear()

    def close(self) -> None:
        self.stop()
        self._account.close()

    def _write_scheduled(self) -> None:
        self._scheduled = False
        self.write()
