"""Runs one request, already read in full, through the ASGI application."""

import asyncio
import re
from collections.abc import Iterable
from typing import Final, Protocol
from urllib.parse import unquote_to_bytes

import httptools

from shoal.errors import ShoalError
from shoal.frontend.buffers import Holding, current_holding
from shoal.frontend.http.app import Application, Event
from shoal.frontend.http.routes.exchange import EXCHANGE, NAMED_MODEL, SENT_HEADERS
from shoal.frontend.http.worker.reader import HttpRequest
from shoal.frontend.http.worker.sockets import reset
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.statuses import error_reply

Headers = Iterable[tuple[bytes, bytes]]

_MODEL_PATH: Final = re.compile(r"/v2/(?:repository/)?models/([^/]+)")


class Responder(Protocol):
    """The connection, as a call sees it."""

    transport: asyncio.Transport
    holding: Holding

    def respond(self, status: int, headers: Headers, body: bytes) -> None: ...

    def begin_stream(self, status: int, headers: Headers) -> None: ...

    async def write_chunk(self, data: bytes) -> None: ...

    def end_stream(self) -> None: ...


class AsgiCall:
    def __init__(self, app: Application, request: HttpRequest, connection: Responder) -> None:
        body = request.body
        self._body: bytes | None = bytes(body.view) if isinstance(body, Upload) else body
        self._connection = connection
        self._start: Event = {}
        self._parts: list[bytes] = []
        self._streaming = False
        self._scope = _scope(request, connection.transport)
        self._task = asyncio.create_task(self._run(app, self._scope))

    @property
    def model(self) -> str:
        """The one that the request is about, or else its path."""
        path: str = self._scope["path"]
        match = _MODEL_PATH.match(path)
        return match[1] if match else self._scope.get(NAMED_MODEL, path)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, app: Application, scope: Event) -> None:
        current_holding.set(self._connection.holding)
        try:
            await app(scope, self._receive, self._send)
            start, body = self._start, b"".join(self._parts)
            status, headers = start["status"], start["headers"]
        except asyncio.CancelledError:
            return  # The task would keep the traceback, and so the reply, in a cycle.
        except Exception as error:
            reply = error_reply(error, scope["path"])
            if self._streaming:  # Too late for a status; the client must not take it for whole.
                reset(self._connection.transport)
                return
            status, headers, body = reply.status, reply.raw_headers(), reply.body
        finally:
            scope.pop(EXCHANGE, None)  # It refers to this call, which would make a cycle.
        if self._streaming:
            self._connection.end_stream()
        else:
            self._connection.respond(status, headers, b"" if scope["method"] == "HEAD" else body)

    async def _receive(self) -> Event:
        body, self._body = self._body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        if not self._parts:
            await asyncio.Future()  # A hang-up cancels the whole call instead.
        return {"type": "http.disconnect"}  # A refusal is waiting for the rest of the body.

    async def _send(self, event: Event) -> None:
        if event["type"] == "http.response.start":
            self._start = event
            self._streaming = all(name != b"content-length" for name, _ in event["headers"])
            if self._streaming:
                self._connection.begin_stream(event["status"], event["headers"])
        elif not self._streaming:
            self._parts.append(event.get("body", b""))
        elif data := event.get("body"):
            await self._connection.write_chunk(data)


def split_target(target: bytes) -> tuple[str, bytes, bytes]:
    """The path as it is routed, the path as it was sent, and the query."""
    try:
        # A request has no fragment. Dropping one would serve a path that no proxy has seen.
        url = httptools.parse_url(target.replace(b"#", b"%23"))
    except httptools.HttpParserInvalidURLError:
        raise ShoalError("the request's target is not a valid URL") from None
    path = url.path or b"/"
    return unquote_to_bytes(path).decode(errors="replace"), path, url.query or b""


def path_of(target: bytes) -> str:
    """Empty if the target has none that can be read."""
    try:
        return split_target(target)[0]
    except ShoalError:
        return ""


def _scope(request: HttpRequest, transport: asyncio.Transport) -> Event:
    path, raw_path, query = split_target(request.target)
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.0" if request.old_version else "1.1",
        "method": request.method.decode(),
        "scheme": "https" if transport.get_extra_info("ssl_object") else "http",
        "path": path,
        "raw_path": raw_path,
        "query_string": query,
        "headers": [(name.lower(), value.strip()) for name, value in request.headers],
        "client": transport.get_extra_info("peername"),
        "server": transport.get_extra_info("sockname"),
        SENT_HEADERS: request.headers,
    }
