"""The ASGI side of the worker: runs a request that has been read in full through Falcon."""

import asyncio
import re
from typing import Final, Protocol

from shoal.frontend.buffers import ReplyAccount, current_reply_account
from shoal.frontend.http.app import Application, Event
from shoal.frontend.http.routes.common import NAMED_MODEL, RECEIVED, SENT_HEADERS, UPLOAD
from shoal.frontend.http.worker.reader import HttpRequest, split_target
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.parameters import Headers
from shoal.frontend.sockets.transports import reset
from shoal.frontend.statuses import error_reply

_MODEL_PATH: Final = re.compile(r"/v2/(?:repository/)?models/([^/]+)")


class Responder(Protocol):
    """What an `AsgiCall` needs of the connection that its request came on."""

    transport: asyncio.Transport
    reply_account: ReplyAccount

    def respond(self, status: int, headers: Headers, body: bytes) -> None: ...

    def begin_stream(self, status: int, headers: Headers) -> None: ...

    async def write_chunk(self, data: bytes) -> None: ...

    def end_stream(self) -> None: ...


class AsgiCall:
    """One request's task in the ASGI application, with the `receive` and `send` that it uses.

    A reply with a Content-Length is collected and written at once. Any other is streamed.
    """

    def __init__(self, app: Application, request: HttpRequest, connection: Responder) -> None:
        self._scope = _scope(request, connection.transport)
        body = request.body
        self._body: bytes | Upload | None = body.take() if isinstance(body, Upload) else body
        self._connection = connection
        self._start: Event = {}
        self._parts: list[bytes] = []
        self._streaming = False
        self._task = asyncio.create_task(self._run(app, self._scope))
        if isinstance(upload := self._body, Upload):  # Its route may never take it over.
            self._task.add_done_callback(lambda _: upload.close())

    @property
    def model(self) -> str:
        """The model that the request is for, or the request's path if it names none."""
        path: str = self._scope["path"]
        match = _MODEL_PATH.match(path)
        return match[1] if match else self._scope.get(NAMED_MODEL, path)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, app: Application, scope: Event) -> None:
        current_reply_account.set(self._connection.reply_account)
        try:
            await app(scope, self._receive, self._send)
            start, body = self._start, b"".join(self._parts)
            status, headers = start["status"], start["headers"]
        except asyncio.CancelledError:
            # Re-raising would leave the traceback, and with it the reply, in a reference cycle with
            # the task.
            return
        except Exception as error:
            reply = error_reply(error, scope["path"])
            # The status has been sent. A reset tells the client that the body is incomplete.
            if self._streaming:
                reset(self._connection.transport)
                return
            status, headers, body = reply.status, reply.raw_headers(), reply.body
        finally:
            # The entry refers to this call, which would be a reference cycle.
            scope.pop(RECEIVED, None)
        if self._streaming:
            self._connection.end_stream()
        else:
            self._connection.respond(status, headers, b"" if scope["method"] == "HEAD" else body)

    async def _receive(self) -> Event:
        body, self._body = self._body, None
        if isinstance(body, Upload):
            return {"type": "http.request", UPLOAD: body}
        if body is not None:
            return {"type": "http.request", "body": body}
        if not self._parts:
            # Wait for ever. If the client leaves, the whole task is cancelled.
            await asyncio.Future()
        # The application has refused the request and is draining its body, which has all been read.
        return {"type": "http.disconnect"}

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


def _scope(request: HttpRequest, transport: asyncio.Transport) -> Event:
    path, raw_path, query = split_target(request.target)
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.0" if request.is_http_10 else "1.1",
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
