"""The ASGI application: reads a request within its limits, then hands it to Falcon."""

import asyncio
import gc
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Final

import msgspec

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.http.routes import inference_routes, metrics_routes
from shoal.frontend.http.routes.exchange import EXCHANGE, SENT_HEADERS, Exchange
from shoal.frontend.http.routes.guard import Guard, audit_refusal
from shoal.frontend.inference.service import inference_for
from shoal.frontend.inference.uploads import Uploads, check_codings, check_head
from shoal.frontend.management.changes import Client
from shoal.frontend.parameters import Headers
from shoal.frontend.scheduler_client.link import Link
from shoal.frontend.security.credentials import Credentials, load_credentials
from shoal.frontend.security.tls import ProtocolFactory, secured
from shoal.frontend.sockets.descriptors import connection_limits
from shoal.frontend.statuses import error_reply
from shoal.ipc.reports.models import Refusal
from shoal.ipc.runtime import runtime_folder
from shoal.linux.heap import reuse_large_buffers

if TYPE_CHECKING:
    from shoal.frontend.grpc.server import GrpcServer

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

# Closing on a client that is still sending resets the connection, and it never sees the error.
LINGER_S: Final = 5.0
_SKIPPED_DIGITS: Final = 4  # A refused body of under 10,000 bytes does not end its connection.


class Application:
    def __init__(self, settings: Settings, credentials: Credentials | None = None) -> None:
        limits = connection_limits(settings)
        self.settings = msgspec.structs.replace(settings, http_max_connections=limits.http)
        self._max_grpc_connections = limits.grpc
        self.http_connections = 0  # That are open. The metrics port's count too.
        self.link = Link(runtime_folder(settings), settings.allow_client_shm)
        self.inference = inference_for(settings, self.link)
        self.uploads = Uploads(settings, self.link.count_refusal)
        self.active = 0
        self._api = inference_routes(settings, self.link, self.inference)
        self._metrics = metrics_routes(settings, self.link)
        credentials = credentials or load_credentials(settings)
        self.guard = Guard(credentials.access, self._api) if credentials.access else None
        self._tls = credentials.tls
        self._credentials = credentials
        self.grpc: GrpcServer | None = None

    def protocol_for(self, listener: socket.socket, http: ProtocolFactory) -> ProtocolFactory:
        """What a worker class must speak on this socket."""
        if self._tls is None or self.is_metrics_port(listener.getsockname()[1]):
            return http
        return secured(http, self._tls, self.settings)

    def is_metrics_port(self, port: int) -> bool:
        return self.settings.allow_metrics and port == self.settings.metrics_port

    def note_refusal(
        self, method: str, path: str, peer: object, headers: Headers, error: Exception
    ) -> None:
        """For a request that no route will see, because of its head or its size."""
        if method == "POST":
            audit_refusal(self._api, path, Client.at(peer, headers), error)

    async def start(self) -> None:
        reuse_large_buffers()
        await self.link.start()
        if self.settings.allow_grpc:  # Which is true only once the port has been reserved.
            from shoal.frontend.grpc.connections import GrpcConnections
            from shoal.frontend.grpc.server import GrpcServer

            settings = self.settings
            connections = GrpcConnections(
                settings.grpc_port or 0,
                self._max_grpc_connections,
                lambda: self.http_connections,
                partial(self.link.count_refusal, Refusal.CONNECTIONS),
            )
            self.grpc = GrpcServer(
                settings,
                self._credentials,
                self.link,
                self.inference,
                self.uploads.budget,
                connections,
            )
            await self.grpc.start()
        gc.freeze()  # What start-up made is here to stay, and need not be traversed again.

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self.active += 1
            try:
                await self._serve(scope, receive, send)
            finally:
                self.active -= 1
        elif scope["type"] == "lifespan":
            await receive()
            await self.start()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            if self.grpc is not None:
                await self.grpc.stop()
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await send({"type": "websocket.close"})

    async def _serve(self, scope: Event, receive: Receive, send: Send) -> None:
        if self.guard is not None and not self.is_metrics_port(scope["server"][1]):
            try:
                self.guard.admit(scope["path"], scope["headers"])
            except ShoalError as error:
                self._note_refusal_of(scope, error)
                await _refuse(error, scope, receive, send, close=not _can_skip_body(scope))
                return
        try:
            check_head(scope["raw_path"] + scope["query_string"], scope["headers"])
            body = await self._read_body(scope, receive)
        except Exception as error:
            self._note_refusal_of(scope, error)
            await _refuse(error, scope, receive, send)
            return
        scope[EXCHANGE] = Exchange(body, scope.get(SENT_HEADERS) or scope["headers"], receive)
        app: Any = self._metrics if self.is_metrics_port(scope["server"][1]) else self._api
        if scope["http_version"] == "1.0" and not streams_reply(scope["path"]):
            send = _confirming_keep_alive(scope, send)
        await app(scope, _body_is_in_the_exchange, send)

    def _note_refusal_of(self, scope: Event, error: Exception) -> None:
        self.note_refusal(
            scope["method"], scope["path"], scope.get("client"), scope["headers"], error
        )

    async def _read_body(self, scope: Event, receive: Receive) -> bytes:
        uploads = self.uploads
        fields = dict(scope["headers"])
        if b"transfer-encoding" in fields:  # Gunicorn would pass a gzip coding on, still packed.
            check_codings(scope["headers"])
        uploads.check_size(int(fields.get(b"content-length", b"").lstrip(b"0") or 0))
        body = bytearray()
        more = True
        try:
            async with asyncio.timeout(self.settings.http_read_timeout_secs):
                while more:
                    event = await receive()
                    if event["type"] != "http.request":
                        raise TimeoutError
                    chunk, more = event.get("body", b""), event.get("more_body", False)
                    uploads.check_size(len(body) + len(chunk))
                    if not body and not more:
                        return bytes(chunk)
                    uploads.charge(len(chunk))
                    body += chunk
            return bytes(body)
        except TimeoutError:
            raise uploads.timeout_error() from None
        finally:
            uploads.refund(len(body))


def streams_reply(path: str) -> bool:
    """Whether it may, as far as the path can tell."""
    return path.endswith(("/generate_stream", "/completions"))


async def _body_is_in_the_exchange() -> Event:
    return {"type": "http.request"}


def _confirming_keep_alive(scope: Event, send: Send) -> Send:
    """Gunicorn's own worker grants it in silence, and a client like `ab -k` waits for a close."""
    if dict(scope["headers"]).get(b"connection", b"").lower() != b"keep-alive":
        return send

    async def confirm(event: Event) -> None:
        if event["type"] == "http.response.start":
            event["headers"] = [*event["headers"], (b"connection", b"keep-alive")]
        await send(event)

    return confirm


def _can_skip_body(scope: Event) -> bool:
    """Whether the connection is worth keeping after a request that is refused by its head."""
    fields = dict(scope["headers"])
    if scope["http_version"] != "1.1" or b"expect" in fields or b"transfer-encoding" in fields:
        return False
    return len(fields.get(b"content-length", b"")) <= _SKIPPED_DIGITS


async def _refuse(
    error: Exception, scope: Event, receive: Receive, send: Send, close: bool = True
) -> None:
    """Answer at once, then discard whatever the client still sends."""
    reply = error_reply(error, scope["path"])
    headers = reply.raw_headers() + ([(b"connection", b"close")] if close else [])
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_S):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
