"""One client's connection: its requests, answered one at a time and in order."""

import asyncio
import re
from collections import deque
from functools import lru_cache
from http import HTTPStatus
from typing import Final, Protocol, cast

from shoal.frontend.buffers import SMALL_BYTES, Holding, no_room_error
from shoal.frontend.http.app import LINGER_S, Application
from shoal.frontend.http.worker.bridge import AsgiCall, Headers, path_of
from shoal.frontend.http.worker.guarded import GuardedReader
from shoal.frontend.http.worker.reader import JSON_LENGTH_FIELD, HttpRequest, RequestReader
from shoal.frontend.http.worker.sockets import UnreadReplies, has_failed, reset
from shoal.frontend.inference.codec.compression import choose_encoding
from shoal.frontend.inference.codec.reply import BINARY, EncodedReply
from shoal.frontend.inference.codec.request import JSON_LENGTH
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.statuses import JSON, error_reply

MAX_PIPELINED: Final = 16  # Reading pauses with this many requests waiting behind the first.
SPILL_AFTER_S: Final = 1.0
STOP_GRACE_S: Final = 0.25  # For a request that is already on its way when the server stops.

_JOINED_BYTES: Final = 16 << 10  # Up to here, one joined write is cheaper than a vectored one.
_INFER_PATH: Final = re.compile(rb"/v2/models/([\w.-]+)(?:/versions/(\d+))?/infer")
_VERSION: Final = b"HTTP/1.1 "  # How every reply begins.
_FIRST_CHECK_S: Final = 0.002
_LONGEST_CHECK_S: Final = 0.25
_CLOSE: Final = b"Connection: close\r\n\r\n"
_OK: Final = "HTTP/1.1 200 OK\r\nContent-Length: %d\r\nContent-Type: "
_JSON_HEAD: Final = f"{_OK}{JSON}\r\n".encode()
_BINARY_HEAD: Final = f"{_OK}{BINARY}\r\n{JSON_LENGTH}: %d\r\n".encode()


class Host(Protocol):
    """The server, as its connections see it."""

    app: Application
    clock_s: float  # Coarse, so that a request need not read the time.
    stopping: bool

    def opened(self, connection: "Connection") -> None: ...

    def closed(self, connection: "Connection") -> None: ...


class _Call(Protocol):
    @property
    def model(self) -> str: ...

    def cancel(self) -> None: ...


class Connection(asyncio.BufferedProtocol):
    def __init__(self, host: Host) -> None:
        self._host = host
        self._app = host.app
        self._waiting: deque[HttpRequest | Exception] = deque()
        self._request: HttpRequest | None = None  # The one being answered.
        self._call: _Call | None = None
        self._since_s = host.clock_s  # When the present wait for the client began.
        self._writable: asyncio.Future[None] | None = None  # While a stream waits for room.
        self._refused_target = b""
        self._deaf = False  # No further request is read.
        self._finished = False  # No further reply is written.
        self._write_blocked = self._read_paused = self._advancing = False
        self._streaming = False  # The present reply's head is written, and more is to come.
        self._half_closed = False  # The client has shut down its sending side.
        self._version_sent = False  # The start of the next reply has gone ahead of it.
        self._unsent_bytes = 0  # What the transport's write buffer counts for in `holding`.

    @property
    def busy(self) -> bool:
        return self._request is not None

    @property
    def waiting_since_s(self) -> float:
        return self._since_s

    @property
    def model(self) -> str:
        """The one that the present request waits for."""
        return "" if self._call is None else self._call.model

    @property
    def streaming(self) -> bool:
        return self._streaming

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        app = self._app
        app.http_connections += 1
        self.holding: Holding = UnreadReplies(app.uploads.budget, self.transport)
        self._serves_models = not app.is_metrics_port(transport.get_extra_info("sockname")[1])
        self._reader: RequestReader = (
            GuardedReader(app.uploads, app.link, self._arrived, app.guard)
            if app.guard is not None and self._serves_models
            else RequestReader(app.uploads, app.link, self._arrived)
        )
        self._host.opened(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        if self._deaf:
            return
        if not self._reader.partial and not self._write_blocked:
            self._since_s = self._host.clock_s
        try:
            self._reader.received(nbytes)
        except Exception as error:
            self.refuse(error)
        if self._reader.partial:
            self._app.uploads.budget.uploaders.add(self)
        if self._waiting or self._reader.wants_continue:
            self._advance()

    def eof_received(self) -> bool:
        """Returns whether to stay open, for a client that may be waiting for its replies.

        One that has hung up looks the same, until it is sent something and answers with a reset.
        So it is sent a few bytes that the reply can begin or go on with, whatever that will be.
        """
        request = self._request
        if self._finished or (request is None and not self._waiting):
            return False
        if request is not None and not self._streaming:
            self._version_sent = True
            self.transport.write(_VERSION)
        elif request is not None:
            if request.old_version:
                return False
            self.transport.write(b"0")  # A chunk's size may have a leading zero.
        self._half_closed = self._deaf = True
        self._reader.close()
        asyncio.get_running_loop().call_soon(self._check_for_reset, _FIRST_CHECK_S)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._deaf = self._finished = True
        if self._call is not None:
            self._call.cancel()
        self._request = self._call = None
        self._drop_waiting()
        self._reader.dispose()
        self.holding.close()
        self._app.uploads.budget.uploaders.discard(self)
        self._app.http_connections -= 1
        self._host.closed(self)

    def pause_writing(self) -> None:
        self._write_blocked = True
        self._count_unsent(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._write_blocked = False
        self._uncount_unsent()
        self._since_s = self._host.clock_s
        if self._writable is not None and not self._writable.done():
            self._writable.set_result(None)
        self._advance()

    def refuse(self, error: Exception) -> None:
        """Answer what came before, then send the error and close."""
        self._deaf = True
        self._refused_target = self._reader.target
        if (request := self._reader.unfinished) is not None:
            self._note_refusal(request, error)
        self._reader.close()
        self._waiting.append(error)
        self._advance()

    def refuse_upload(self, error: Exception) -> None:
        """Give up the body that is arriving, if there is one, to make room for a reply."""
        if self._reader.unfinished is not None and not self.busy:
            self.refuse(error)

    def give_way(self, error: Exception) -> None:
        """Cancel the present request, answer it with this error if that is possible, and close."""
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
        settings = self._app.settings
        waited_s = now_s - self._since_s
        if waited_s > SPILL_AFTER_S:
            self._reader.spill()
        if self._unsent_bytes and not self.transport.get_write_buffer_size():
            self._uncount_unsent()
        if self.busy and not self._write_blocked:
            return
        if self.transport.get_write_buffer_size():
            if waited_s > settings.http_read_timeout_secs:
                reset(self.transport)
        elif self._finished:
            if waited_s > (STOP_GRACE_S if self._host.stopping else LINGER_S):
                self.transport.abort()
        elif self._reader.partial:
            if waited_s > settings.http_read_timeout_secs:
                self.refuse(self._app.uploads.timeout_error())
        elif waited_s > settings.http_keep_alive_secs:
            self.transport.close()

    @property
    def idle(self) -> bool:
        return not self.busy and not self._waiting and not self._reader.partial

    @property
    def reusable(self) -> bool:
        """Whether another process could carry on with it, if it is idle."""
        transport = self.transport
        in_use = self._deaf or transport.is_closing() or transport.get_write_buffer_size()
        return not in_use and transport.get_extra_info("ssl_object") is None

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Answer the present request. The headers must give the length."""
        if status == HTTPStatus.OK and not self.holding.has_room(len(body)):
            self._respond_with_error(no_room_error())
        else:
            self._send(_head(status, headers), body)

    def begin_stream(self, status: int, headers: Headers) -> None:
        request = self._request
        assert request is not None
        head = _head(status, headers)
        if request.old_version:  # It has no chunks, so only closing can end the body.
            request.keep_alive = False
        else:
            head += b"Transfer-Encoding: chunked\r\n"
        self._streaming = True
        if self._version_sent:
            head = self._without_version(head)
        if not self.transport.is_closing():
            self.transport.write(head + (b"\r\n" if request.keep_alive else _CLOSE))

    async def write_chunk(self, data: bytes) -> None:
        """Returns when the client has room for more."""
        if self._request is not None and not self.transport.is_closing():
            self._since_s = self._host.clock_s
            chunked = not self._request.old_version
            if len(data) > SMALL_BYTES:
                framed = (b"%x\r\n" % len(data), data, b"\r\n")
                self._write_large(framed if chunked else (data,), len(data))
            else:
                self.transport.write(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
        if self._write_blocked:
            self._writable = asyncio.Future()
            await self._writable

    def end_stream(self) -> None:
        request, self._streaming = self._request, False
        if request is not None and not self.transport.is_closing():
            if not request.old_version:
                self.transport.write(b"0\r\n\r\n")
            self._replied(request.keep_alive and not self._host.stopping and not self._is_last())

    def _arrived(self, request: HttpRequest) -> None:
        if self._deaf:
            request.close()
            return
        self._deaf = not request.keep_alive
        if self._request is not None or self._waiting or self._write_blocked:
            self._waiting.append(request)
        else:
            self._start(request)

    def _advance(self) -> None:
        if self._advancing:  # An error was answered at once, from within the loop below.
            return
        if self.transport.is_closing():  # The last write may have met a reset.
            return
        self._advancing = True
        waiting = self._waiting
        while waiting and self._request is None and not self._write_blocked:
            if isinstance(request := waiting.popleft(), HttpRequest):
                self._start(request)
            else:
                self._respond_with_error(request)
        self._advancing = False
        if waiting or self._read_paused:
            self._regulate()
        if self._reader.wants_continue and self._request is None and not waiting:
            self._reader.wants_continue = False
            if not self.transport.is_closing():
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _regulate(self) -> None:
        """Bound what a client can send ahead."""
        bodies = [one.body for one in self._waiting if isinstance(one, HttpRequest)]
        large = [body for body in bodies if isinstance(body, Upload) or len(body) > _JOINED_BYTES]
        for body in large:
            if isinstance(body, Upload):
                body.spill()
        pause = bool(large) or len(bodies) >= MAX_PIPELINED
        if pause != self._read_paused and not self.transport.is_closing():
            self._read_paused = pause
            (self.transport.pause_reading if pause else self.transport.resume_reading)()

    def _start(self, request: HttpRequest) -> None:
        self._request = request
        if request.refusal is not None:
            self._note_refusal(request, request.refusal)
            self._respond_with_error(request.refusal)
            return
        fields = request.fields
        try:
            if (model := self._plain_inference(request)) is None:
                self._call = AsgiCall(self._app, request, self)
                return
            length = fields.get(JSON_LENGTH_FIELD)
            self._call = self._app.inference.start(
                model[0],
                model[1],
                request.headers,
                None if length is None else length.decode("latin-1"),
                request.body,
                self._respond_with_inference,
            )
        except Exception as error:
            self._respond_with_error(error)
        finally:
            request.close()

    def _plain_inference(self, request: HttpRequest) -> tuple[str, str] | None:
        """The model and version, if the request needs nothing of Falcon."""
        fields = request.fields
        accepted = fields.get(b"accept-encoding")
        plain = (
            self._serves_models
            and request.method == b"POST"
            and len(fields) == len(request.headers)
            and b"content-encoding" not in fields
            and (accepted is None or choose_encoding(accepted.decode("latin-1")) is None)
        )
        return _inference_path(request.target) if plain else None

    def _respond_with_inference(self, result: EncodedReply | Exception) -> None:
        if type(result) is not EncodedReply:
            self._respond_with_error(result)
        elif len(result.body) > SMALL_BYTES and not self.holding.has_room(len(result.body)):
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
        """End the head with what becomes of the connection, and write the reply."""
        transport, request = self.transport, self._request
        if transport.is_closing():
            return
        last = (self._host.stopping or self._half_closed) and not self._waiting
        if self._version_sent:
            head = self._without_version(head)
        if request is None or not request.keep_alive or last:
            keep_alive, head = False, head + _CLOSE
        else:
            keep_alive = True
            head += b"Connection: keep-alive\r\n\r\n" if request.old_version else b"\r\n"
        if len(body) <= _JOINED_BYTES:
            transport.write(head + body)
        else:
            self._write_large((head, body), len(body))
        self._replied(keep_alive)

    def _write_large(self, pieces: tuple[bytes, ...], size_bytes: int) -> None:
        """The transport keeps the whole of a body for as long as any of it is unsent."""
        self.transport.writelines(pieces)
        if size_bytes > SMALL_BYTES and self.transport.get_write_buffer_size():
            self._count_unsent(size_bytes)

    def _count_unsent(self, size_bytes: int) -> None:
        if (more_bytes := size_bytes - self._unsent_bytes) > 0:
            self._unsent_bytes = size_bytes
            self.holding.add(more_bytes)

    def _uncount_unsent(self) -> None:
        self.holding.remove(self._unsent_bytes)
        self._unsent_bytes = 0

    def _is_last(self) -> bool:
        return self._half_closed and not self._waiting

    def _without_version(self, head: bytes) -> bytes:
        self._version_sent = False
        return head.removeprefix(_VERSION)

    def _check_for_reset(self, delay_s: float) -> None:
        """The event loop no longer reads the socket, and so would not notice."""
        if self.transport.is_closing():
            return
        if has_failed(self.transport):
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
        self._since_s = self._host.clock_s
        if not keep_alive:
            self._finish(linger=request is None or self._reader.partial)
        if self._waiting or self._read_paused or self._reader.wants_continue:
            self._advance()

    def _finish(self, linger: bool) -> None:
        self._deaf = self._finished = True
        self._reader.close()
        self._drop_waiting()
        # The last write may have met a reset.
        if linger and not self._half_closed and not self.transport.is_closing():
            self.transport.write_eof()
        else:
            self.transport.close()

    def _drop_waiting(self) -> None:
        while self._waiting:
            if isinstance(request := self._waiting.pop(), HttpRequest):
                request.close()


def _head(status: int, headers: Headers) -> bytes:
    lines = [b"HTTP/1.1 %d %s\r\n" % (status, HTTPStatus(status).phrase.encode())]
    # In Triton's letter case, which some clients rely on.
    lines += [b"%s: %s\r\n" % (k.title(), v) for k, v in headers if k != b"connection"]
    return b"".join(lines)


@lru_cache(maxsize=1024)
def _inference_path(target: bytes) -> tuple[str, str] | None:
    match = _INFER_PATH.fullmatch(target)
    return (match[1].decode(), (match[2] or b"").decode()) if match else None
