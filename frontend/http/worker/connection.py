"""One client's HTTP/1.1 connection, whose requests are answered one at a time and in order."""

import asyncio
import re
from collections import deque
from functools import lru_cache
from http import HTTPStatus
from typing import Final, Protocol, cast

from shoal.frontend.buffers import SMALL_BYTES, ReplyAccount, no_room_error
from shoal.frontend.http.app import LINGER_S, Application
from shoal.frontend.http.worker.asgi_call import AsgiCall
from shoal.frontend.http.worker.reader import (
    JSON_LENGTH_FIELD,
    GuardedReader,
    HttpRequest,
    RequestReader,
    path_of,
)
from shoal.frontend.inference.codec.compression import choose_encoding
from shoal.frontend.inference.codec.reply import BINARY, EncodedReply
from shoal.frontend.inference.codec.request import JSON_LENGTH
from shoal.frontend.inference.uploads import SPILL_AFTER_S, Upload
from shoal.frontend.offload.pacing import SLICE_BYTES, slices
from shoal.frontend.parameters import Headers
from shoal.frontend.sockets.transports import ConnectionReplyAccount, reset, was_reset
from shoal.frontend.statuses import JSON, error_reply

MAX_PIPELINED: Final = 16  # Reading pauses when this many requests are queued.
# When stopping, how long an idle connection stays open for a request that may be on its way.
STOP_GRACE_S: Final = 0.25

# Up to this size, joining the head and the body is cheaper than a vectored write.
_MAX_JOINED_BYTES: Final = 16 << 10
_INFER_PATH: Final = re.compile(rb"/v2/models/([\w.-]+)(?:/versions/(\d+))?/infer")
_REPLY_PREFIX: Final = b"HTTP/1.1 "  # Every reply begins with these bytes.
# A half-closed connection is checked for a reset, at intervals that double from the first of these
# to the second.
_FIRST_CHECK_S: Final = 0.002
_LONGEST_CHECK_S: Final = 0.25
_CLOSE: Final = b"Connection: close\r\n\r\n"
_OK: Final = "HTTP/1.1 200 OK\r\nContent-Length: %d\r\nContent-Type: "
_JSON_HEAD: Final = f"{_OK}{JSON}\r\n".encode()
_BINARY_HEAD: Final = f"{_OK}{BINARY}\r\n{JSON_LENGTH}: %d\r\n".encode()


class ConnectionOwner(Protocol):
    """What a connection needs of the server that accepted it."""

    app: Application
    clock_s: float  # The time, updated once a tick so that a request need not read the clock.
    stopping: bool

    def opened(self, connection: "HttpConnection") -> None: ...

    def closed(self, connection: "HttpConnection") -> None: ...


class _RunningCall(Protocol):
    """The work on the current request: an `HttpInferCall` or an `AsgiCall`."""

    @property
    def model(self) -> str: ...

    def cancel(self) -> None: ...


class HttpConnection(asyncio.BufferedProtocol):
    """The asyncio protocol of one connection.

    `buffer_updated` feeds the `RequestReader`, which passes each complete request to `_arrived`.
    `_start` then runs it, on the fast path or through Falcon. The reply goes out through `_send`,
    or through the three stream methods, and `_replied` starts the next queued request. The
    server enforces its timeouts, by calling `check_deadline` every tick.
    """

    def __init__(self, server: ConnectionOwner) -> None:
        self._server = server
        self._app = server.app
        self._budget = server.app.uploads.budget
        # Pipelined requests. An exception stands for a refused request, and is answered last.
        self._queued: deque[HttpRequest | Exception] = deque()
        self._request: HttpRequest | None = None  # The request being answered.
        self._call: _RunningCall | None = None
        self._waiting_since_s = server.clock_s  # When the current wait for the client began.
        # Set while a stream waits for the write buffer to drain.
        self._writable: asyncio.Future[None] | None = None
        # The refused request's URL, which decides the format of its error.
        self._refused_target = b""
        self._reading_ended = False  # No further request is read.
        self._writing_ended = False  # No further reply is written.
        self._write_blocked = self._read_paused = self._starting_queued = False
        self._streaming = False  # The current reply's head is written, and more is to come.
        self._half_closed = False  # The client has shut down its sending side.
        # `eof_received` has already written the next reply's first bytes.
        self._prefix_sent = False
        self._sending: asyncio.Task[None] | None = None  # Writes a large reply over TLS.
        self._unsent_bytes = 0  # How much of the write buffer is charged to `reply_account`.

    @property
    def busy(self) -> bool:
        """Whether a request is being answered. One that is still arriving does not count."""
        return self._request is not None

    @property
    def waiting_since_s(self) -> float:
        return self._waiting_since_s

    @property
    def model(self) -> str:
        """The model that the current request is waiting for, or "" if there is no request."""
        return "" if self._call is None else self._call.model

    @property
    def streaming(self) -> bool:
        return self._streaming

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        app = self._app
        self.reply_account: ReplyAccount = ConnectionReplyAccount(self._budget, self.transport)
        self._serves_models = not app.is_metrics_port(transport.get_extra_info("sockname")[1])
        self._reader: RequestReader = (
            GuardedReader(app.uploads, app.link, self._arrived, app.guard)
            if app.guard is not None and self._serves_models
            else RequestReader(app.uploads, app.link, self._arrived)
        )
        self._server.opened(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        if self._reading_ended:
            return
        if not self._reader.partial and not self._write_blocked:
            self._waiting_since_s = self._server.clock_s
        try:
            self._reader.received(nbytes)
        except Exception as error:
            self.refuse(error)
        if self._reader.partial:
            self._budget.add_uploader(self)
        if self._queued or self._reader.wants_continue:
            self._start_queued()

    def eof_received(self) -> bool:
        """Return whether to stay open, because the client may still be waiting for replies.

        A client that has only shut down its sending side looks the same as one that has left, until
        it is sent something: one that has left answers with a reset. So this writes a few bytes
        that are valid whatever the reply turns out to be, and then watches for a reset.
        """
        request = self._request
        if self._writing_ended or (request is None and not self._queued):
            return False
        if request is not None and not self._streaming:
            self._prefix_sent = True
            self.transport.write(_REPLY_PREFIX)
        elif request is not None:
            if request.is_http_10:
                return False
            self.transport.write(b"0")  # A chunk's size may have a leading zero.
        self._half_closed = self._reading_ended = True
        self._reader.close()
        asyncio.get_running_loop().call_soon(self._check_for_reset, _FIRST_CHECK_S)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._reading_ended = self._writing_ended = True
        if self._call is not None:
            self._call.cancel()
        self._request = self._call = None
        self._drop_queued()
        self._reader.dispose()
        self.reply_account.close()
        self._budget.remove_uploader(self)
        self._server.closed(self)

    def pause_writing(self) -> None:
        self._write_blocked = True
        self._count_unsent(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._write_blocked = False
        self._uncount_unsent()
        self._waiting_since_s = self._server.clock_s
        if self._writable is not None and not self._writable.done():
            self._writable.set_result(None)
        self._start_queued()

    def refuse(self, error: Exception) -> None:
        """Stop reading. Answer the earlier requests, then send this error and close."""
        self._reading_ended = True
        self._refused_target = self._reader.target
        if (request := self._reader.unfinished) is not None:
            self._note_refusal(request, error)
        self._reader.close()
        self._queued.append(error)
        self._start_queued()

    def refuse_upload(self, error: Exception) -> None:
        """Refuse the request whose body is arriving, if there is one, to free its memory."""
        if self._reader.unfinished is not None and not self.busy:
            self.refuse(error)

    def evict(self, error: Exception) -> None:
        """Cancel the current request, answer it with this error if that is possible, and close."""
        assert self._request is not None
        if self._call is not None:
            self._call.cancel()
        if self._streaming or self.transport.get_write_buffer_size():
            reset(self.transport)
        else:
            self._request.keep_alive = False
            self._respond_with_error(error)
            self.transport.close()

    def check_deadline(self, now_s: float) -> None:
        """Enforce the timeout that applies to whatever the connection is waiting for."""
        settings = self._app.settings
        waited_s = now_s - self._waiting_since_s
        if waited_s > SPILL_AFTER_S:
            self._reader.spill()
        if self._unsent_bytes and not self.transport.get_write_buffer_size():
            self._uncount_unsent()
        if self.busy and not self._write_blocked:
            return
        if self.transport.get_write_buffer_size():
            if waited_s > settings.http_read_timeout_secs:
                reset(self.transport)
        elif self._writing_ended:
            if waited_s > (STOP_GRACE_S if self._server.stopping else LINGER_S):
                self.transport.abort()
        elif self._reader.partial:
            if waited_s > settings.http_read_timeout_secs:
                self.refuse(self._app.uploads.timeout_error())
        elif waited_s > settings.http_keep_alive_secs:
            self.transport.close()

    @property
    def idle(self) -> bool:
        return not self.busy and not self._queued and not self._reader.partial

    @property
    def reusable(self) -> bool:
        """Whether another process could take over this connection, provided that it is idle."""
        transport = self.transport
        in_use = self._reading_ended or transport.is_closing() or transport.get_write_buffer_size()
        return not in_use and transport.get_extra_info("ssl_object") is None

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Answer the current request. The headers must include Content-Length."""
        if status == HTTPStatus.OK and not self.reply_account.has_room(len(body)):
            self._respond_with_error(no_room_error())
        else:
            self._send(_head(status, headers), body)

    def begin_stream(self, status: int, headers: Headers) -> None:
        request = self._request
        assert request is not None
        head = _head(status, headers)
        if request.is_http_10:  # HTTP/1.0 has no chunks, so only closing can end the body.
            request.keep_alive = False
        else:
            head += b"Transfer-Encoding: chunked\r\n"
        self._streaming = True
        if self._prefix_sent:
            head = self._without_prefix(head)
        if not self.transport.is_closing():
            self.transport.write(head + (b"\r\n" if request.keep_alive else _CLOSE))

    async def write_chunk(self, data: bytes) -> None:
        """Write part of a streamed body, and return when the write buffer has room for more."""
        if self._request is not None and not self.transport.is_closing():
            self._waiting_since_s = self._server.clock_s
            chunked = not self._request.is_http_10
            if len(data) > SMALL_BYTES:
                framed = (b"%x\r\n" % len(data), data, b"\r\n")
                pieces = framed if chunked else (data,)
                if self._is_slow_to_encrypt(data):
                    await self._write_in_slices(pieces)
                else:
                    self._write_large(pieces, len(data))
            else:
                self.transport.write(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
        if self._write_blocked:
            self._writable = asyncio.Future()
            await self._writable

    def end_stream(self) -> None:
        request, self._streaming = self._request, False
        if request is not None and not self.transport.is_closing():
            if not request.is_http_10:
                self.transport.write(b"0\r\n\r\n")
            self._replied(
                request.keep_alive and not self._server.stopping and not self._is_last_reply()
            )

    def _arrived(self, request: HttpRequest) -> None:
        if self._reading_ended:
            request.close()
            return
        self._reading_ended = not request.keep_alive
        if self._request is not None or self._queued or self._write_blocked:
            self._queued.append(request)
        else:
            self._start(request)

    def _start_queued(self) -> None:
        """Start the next queued request if the connection is free, and send any `100 Continue`."""
        if self._starting_queued:  # The loop below answered a request at once, which led back here.
            return
        if self.transport.is_closing():  # The last write may have met a reset.
            return
        self._starting_queued = True
        queued = self._queued
        while queued and self._request is None and not self._write_blocked:
            if isinstance(request := queued.popleft(), HttpRequest):
                self._start(request)
            else:
                self._respond_with_error(request)
        self._starting_queued = False
        if queued or self._read_paused:
            self._limit_pipelining()
        if self._reader.wants_continue and self._request is None and not queued:
            self._reader.wants_continue = False
            if not self.transport.is_closing():
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _limit_pipelining(self) -> None:
        """Pause reading while many requests are queued, or any large one, and resume afterwards."""
        bodies = [one.body for one in self._queued if isinstance(one, HttpRequest)]
        large = [
            body for body in bodies if isinstance(body, Upload) or len(body) > _MAX_JOINED_BYTES
        ]
        for body in large:
            if isinstance(body, Upload):
                body.spill()
        pause = bool(large) or len(bodies) >= MAX_PIPELINED
        if pause != self._read_paused and not self.transport.is_closing():
            self._read_paused = pause
            (self.transport.pause_reading if pause else self.transport.resume_reading)()

    def _start(self, request: HttpRequest) -> None:
        """Begin to answer a request: on the fast path if it qualifies, or else through Falcon."""
        self._request = request
        if request.refusal is not None:
            self._note_refusal(request, request.refusal)
            self._respond_with_error(request.refusal)
            return
        fields = request.fields
        try:
            if (model := self._fast_path_model(request)) is None:
                self._call = AsgiCall(self._app, request, self)
                return
            length = fields.get(JSON_LENGTH_FIELD)
            self._call = self._app.inference.infer(
                model[0],
                model[1],
                request.headers,
                None if length is None else length.decode("latin-1"),
                request.body,
                self._respond_with_inference,
            )
        except Exception as error:
            # A client that pipelines bad requests could otherwise keep the loop for many of them.
            if self._app.offloader.pacer.has_time():
                self._respond_with_error(error)
            else:
                asyncio.get_running_loop().call_soon(self._respond_late, request, error)
        finally:
            request.close()

    def _respond_late(self, request: HttpRequest, error: Exception) -> None:
        if self._request is request:
            self._respond_with_error(error)

    def _fast_path_model(self, request: HttpRequest) -> tuple[str, str] | None:
        """Return the model and version if this is an `/infer` request that can bypass Falcon."""
        fields = request.fields
        accepted = fields.get(b"accept-encoding")
        plain = (
            self._serves_models
            and request.method == b"POST"
            and len(fields) == len(request.headers)  # No header is repeated.
            and b"content-encoding" not in fields
            and (accepted is None or choose_encoding(accepted.decode("latin-1")) is None)
        )
        return _inference_path(request.target) if plain else None

    def _respond_with_inference(self, result: EncodedReply | Exception) -> None:
        if type(result) is not EncodedReply:
            self._respond_with_error(result)
        elif len(result.body) > SMALL_BYTES and not self.reply_account.has_room(len(result.body)):
            self._respond_with_error(no_room_error())
        elif result.json_length is None:
            self._send(_JSON_HEAD % len(result.body), result.body)
        else:
            self._send(_BINARY_HEAD % (len(result.body), result.json_length), result.body)

    def _respond_with_error(self, error: Exception) -> None:
        target = self._refused_target if self._request is None else self._request.target
        reply = error_reply(error, path_of(target))
        only_head = self._request is not None and self._request.method == b"HEAD"
        self.respond(reply.status, reply.raw_headers(), b"" if only_head else reply.body)

    def _send(self, head: bytes, body: bytes) -> None:
        """Complete the head with the Connection header, if one is needed, and write the reply."""
        transport, request = self.transport, self._request
        if transport.is_closing():
            return
        last = (self._server.stopping or self._half_closed) and not self._queued
        if self._prefix_sent:
            head = self._without_prefix(head)
        if request is None or not request.keep_alive or last:
            keep_alive, head = False, head + _CLOSE
        else:
            keep_alive = True
            head += b"Connection: keep-alive\r\n\r\n" if request.is_http_10 else b"\r\n"
        if len(body) <= _MAX_JOINED_BYTES:
            transport.write(head + body)
        elif self._is_slow_to_encrypt(body):
            self._streaming = True
            self._sending = asyncio.create_task(self._send_in_slices((head, body), keep_alive))
            return
        else:
            self._write_large((head, body), len(body))
        self._replied(keep_alive)

    def _write_large(self, pieces: tuple[bytes, ...], size_bytes: int) -> None:
        """Write a large body, and charge all of it: the transport keeps it until all is sent."""
        self.transport.writelines(pieces)
        if size_bytes > SMALL_BYTES and self.transport.get_write_buffer_size():
            self._count_unsent(size_bytes)

    def _is_slow_to_encrypt(self, data: bytes) -> bool:
        return len(data) > SLICE_BYTES and self.transport.get_extra_info("ssl_object") is not None

    async def _send_in_slices(self, pieces: tuple[bytes, ...], keep_alive: bool) -> None:
        await self._write_in_slices(pieces)
        self._streaming, self._sending = False, None
        if not self.transport.is_closing():
            self._replied(keep_alive and not self._server.stopping)

    async def _write_in_slices(self, pieces: tuple[bytes, ...]) -> None:
        """As `_write_large`, for TLS, which encrypts all that it is given before it returns."""
        size_bytes = sum(map(len, pieces))
        self._count_unsent(size_bytes)
        for piece in pieces:
            for part in slices(len(piece)):
                await self._app.offloader.pacer.wait()
                if self.transport.is_closing():
                    return
                self.transport.write(memoryview(piece)[part])
                self._count_unsent(size_bytes)
        if not self.transport.get_write_buffer_size():
            self._uncount_unsent()

    def _count_unsent(self, size_bytes: int) -> None:
        if (more_bytes := size_bytes - self._unsent_bytes) > 0:
            self._unsent_bytes = size_bytes
            self.reply_account.add(more_bytes)

    def _uncount_unsent(self) -> None:
        self.reply_account.remove(self._unsent_bytes)
        self._unsent_bytes = 0

    def _is_last_reply(self) -> bool:
        return self._half_closed and not self._queued

    def _without_prefix(self, head: bytes) -> bytes:
        self._prefix_sent = False
        return head.removeprefix(_REPLY_PREFIX)

    def _check_for_reset(self, delay_s: float) -> None:
        """Poll a half-closed socket. The event loop no longer reads it, so would miss a reset."""
        if self.transport.is_closing():
            return
        if was_reset(self.transport):
            self.transport.abort()
        else:
            next_delay_s = min(2 * delay_s, _LONGEST_CHECK_S)
            asyncio.get_running_loop().call_later(delay_s, self._check_for_reset, next_delay_s)

    def _note_refusal(self, request: HttpRequest, error: Exception) -> None:
        method, peer = request.method.decode("latin-1"), self.transport.get_extra_info("peername")
        self._app.note_refusal(method, path_of(request.target), peer, request.headers, error)

    def _replied(self, keep_alive: bool) -> None:
        request = self._request
        self._request = self._call = None
        self._waiting_since_s = self._server.clock_s
        if not keep_alive:
            self._finish(linger=request is None or self._reader.partial)
        if self._queued or self._read_paused or self._reader.wants_continue:
            self._start_queued()

    def _finish(self, linger: bool) -> None:
        """End the connection after its last reply.

        With `linger`, only the sending side is shut down for now. A close would reset a client that
        is still sending, and it would lose the reply.
        """
        self._reading_ended = self._writing_ended = True
        self._reader.close()
        self._drop_queued()
        # The last write may have met a reset.
        if linger and not self._half_closed and not self.transport.is_closing():
            self.transport.write_eof()
        else:
            self.transport.close()

    def _drop_queued(self) -> None:
        while self._queued:
            if isinstance(request := self._queued.pop(), HttpRequest):
                request.close()


def _head(status: int, headers: Headers) -> bytes:
    lines = [b"HTTP/1.1 %d %s\r\n" % (status, HTTPStatus(status).phrase.encode())]
    # Header names are capitalised as Triton's are, which some clients rely on.
    lines += [b"%s: %s\r\n" % (k.title(), v) for k, v in headers if k != b"connection"]
    return b"".join(lines)


@lru_cache(maxsize=1024)
def _inference_path(target: bytes) -> tuple[str, str] | None:
    """Return the model and version in the path of `/infer`, or None for any other target."""
    match = _INFER_PATH.fullmatch(target)
    return (match[1].decode(), (match[2] or b"").decode()) if match else None
