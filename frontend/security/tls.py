"""A TLS layer between a TCP connection and the protocol on it, HTTP/1.1 or gRPC's HTTP/2.

OpenSSL does the work, through `ssl.SSLObject`. The event loop's own TLS wrapper is not used, for
four reasons. It hides a connection until the handshake ends, so the connection cannot be counted.
It leaves unsent bytes out of the write buffer's size, so a slow reader looks idle. It cannot stop
writing and go on reading. And it closes only when the client agrees to. With this layer, a TLS
connection behaves as a plain one does.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any, Final, cast

from shoal.config.server.settings import Settings

logger = logging.getLogger(__name__)

HANDSHAKE_LIMIT_S: Final = 10.0
# OpenSSL's buffers never shrink, so it is given at most this much at once.
_SLICE_BYTES: Final = 64 << 10
# One read may hold thousands of records. After this long, the rest wait for the loop's next turn.
_TURN_S: Final = 0.004

ProtocolFactory = Callable[[], asyncio.BaseProtocol]


def with_tls(
    factory: Callable[[], asyncio.BufferedProtocol], context: ssl.SSLContext, settings: Settings
) -> ProtocolFactory:
    """Return a factory that wraps each of `factory`'s protocols in TLS."""
    limit_s = min(HANDSHAKE_LIMIT_S, settings.http_read_timeout_secs)
    return lambda: _TlsLayer(factory(), context, limit_s)


class _TlsLayer(asyncio.Protocol):
    """Acts as the protocol of the TCP transport, and as the transport of the inner protocol."""

    def __init__(self, inner: asyncio.BufferedProtocol, context: ssl.SSLContext, limit_s: float):
        self._inner: Any = inner
        self._limit_s = limit_s
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._established = False
        self._paused = False  # Whether the inner protocol wants nothing for now.
        self._tcp_paused = False  # Also true until the records that were left over are delivered.
        self._scheduled = False
        self._ended = False  # Nothing more is sent, and what arrives is dropped.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tcp = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(self._limit_s, self._tcp.abort)
        self._inner.connection_made(self)

    def data_received(self, data: bytes) -> None:
        if not self._ended:
            self._incoming.write(data)
            self._deliver()

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended = True
        self._deadline.cancel()
        inner, self._inner = self._inner, None  # The inner protocol refers back to this layer.
        inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def write(self, data: bytes) -> None:
        """Encrypt and send. Data that is written before the handshake has ended is dropped."""
        rest = memoryview(data)
        while rest and self._established and not self._ended and not self.is_closing():
            try:
                rest = rest[self._ssl.write(rest[:_SLICE_BYTES]) :]
            except ssl.SSLError:
                self.abort()
            self._flush()

    def writelines(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self.write(piece)

    def write_eof(self) -> None:
        """Half-close the TCP connection. TLS 1.2 has no half-close, so later input is dropped."""
        self._end()
        if not self.is_closing():
            self._tcp.write_eof()

    def close(self) -> None:
        self._end()
        self._tcp.close()

    def abort(self) -> None:
        self._ended = True
        self._tcp.abort()

    def is_closing(self) -> bool:
        return self._tcp.is_closing()

    def pause_reading(self) -> None:
        self._paused = True
        self._pause_tcp(True)

    def resume_reading(self) -> None:
        self._paused = False
        self._deliver_soon()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._ssl if name == "ssl_object" else self._tcp.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        return self._tcp.get_write_buffer_size()

    def _pause_tcp(self, paused: bool) -> None:
        if paused != self._tcp_paused and not self.is_closing():
            self._tcp_paused = paused
            (self._tcp.pause_reading if paused else self._tcp.resume_reading)()

    def _deliver_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._deliver_scheduled)

    def _deliver_scheduled(self) -> None:
        self._scheduled = False
        self._deliver()

    def _deliver(self) -> None:
        """Advance the handshake, and pass what can be decrypted in a turn to the inner protocol."""
        ends_s = monotonic() + _TURN_S
        try:
            if not self._established and not self._ended:
                self._ssl.do_handshake()
                self._established = True
                self._deadline.cancel()
            while not self._paused and not self._ended and not self.is_closing():
                if not self._incoming.pending and not self._ssl.pending():
                    break
                if not self._deliver_record():
                    self.close()
                if monotonic() > ends_s:
                    break
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.close()
        except ssl.SSLError as error:
            self._fail(error)
        self._flush()
        if monotonic() > ends_s:
            self._deliver_soon()
        self._pause_tcp(self._paused or self._scheduled)

    def _deliver_record(self) -> bool:
        """Decrypt one record. Return False if the client has closed its side of TLS."""
        buffer = self._inner.get_buffer(-1)  # An upload is decrypted straight into shared memory.
        room_bytes = min(len(buffer), _SLICE_BYTES)
        if size_bytes := cast(int, self._ssl.read(room_bytes, buffer)):
            self._inner.buffer_updated(size_bytes)
        return size_bytes > 0

    def _fail(self, error: ssl.SSLError) -> None:
        """End the connection. Any client can cause this at will, so it is logged at debug level."""
        logger.debug("TLS with %s failed: %s", self._tcp.get_extra_info("peername"), error)
        self._flush()  # Send the TLS alert, which tells the client why.
        if self._established:
            self.abort()
        # Closing could reset the connection and lose the alert. The handshake's deadline ends it.
        else:
            self.write_eof()

    def _end(self) -> None:
        if self._established and not self._ended:
            # `unwrap` raises because the client's close_notify has not come, which is not needed.
            with suppress(ssl.SSLError):
                self._ssl.unwrap()
            self._flush()
        self._ended = True

    def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self._ended and not self.is_closing():
            self._tcp.write(data)
