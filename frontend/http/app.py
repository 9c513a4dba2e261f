"""The ASGI application, which owns everything that one frontend process shares.

It checks a request's access and limits, reads the body, and then passes the request to Falcon.
Shoal's own worker has usually made those checks already. They are made here too, so that the
application is complete under any ASGI server.
"""

import asyncio
import gc
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final, cast

from shoal.config.server.settings import Settings
from shoal.config.server.trace_flags import OPENTELEMETRY
from shoal.config.server.tracing import tracing_of
from shoal.frontend.http.routes import inference_routes, metrics_routes
from shoal.frontend.http.routes.common import RECEIVED, SENT_HEADERS, UPLOAD, ReceivedRequest
from shoal.frontend.http.routes.guard import RouteGuard, audit_refusal
from shoal.frontend.inference.offloader import Offloader
from shoal.frontend.inference.service import Inference
from shoal.frontend.inference.uploads import Upload, Uploads, check_codings, check_head
from shoal.frontend.management.audit import CallOrigin
from shoal.frontend.offload.pool import HelperLimits, Helpers
from shoal.frontend.parameters import Headers
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.security.credentials import Credentials, load_credentials
from shoal.frontend.statuses import error_reply
from shoal.ipc.runtime import runtime_folder
from shoal.linux.heap import reuse_large_buffers

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

# How long to go on reading after a refusal. Closing while the client is still sending would reset
# the connection, and the client would never see the error.
LINGER_S: Final = 5.0


class Application:
    """One frontend: its link to the scheduler, its budget of memory, and its Falcon routes."""

    def __init__(
        self,
        settings: Settings,
        credentials: Credentials | None = None,
        scheduler_pid: int | None = None,
    ) -> None:
        self.settings = settings
        self.link = SchedulerLink(
            runtime_folder(settings), settings.allow_client_shm, scheduler_pid
        )
        self.uploads = Uploads(settings, self.link.count_refusal)
        helpers = Helpers(HelperLimits.for_one_of(settings.frontend_count()))
        self.offloader = Offloader(self.link, self.uploads, helpers)
        self.inference = _make_inference(settings, self.link, self.offloader)
        self._api = inference_routes(settings, self.link, self.inference)
        self._metrics = metrics_routes(settings, self.link)
        credentials = credentials or load_credentials(settings)
        self.guard = RouteGuard(credentials.access, self._api) if credentials.access else None
        self.tls = credentials.tls
        self.credentials = credentials

    def is_metrics_port(self, port: int) -> bool:
        return self.settings.allow_metrics and port == self.settings.metrics_port

    def note_refusal(
        self, method: str, path: str, peer: object, headers: Headers, error: Exception
    ) -> None:
        """Write the audit record of a request that was refused before it reached its route."""
        if method == "POST":
            audit_refusal(self._api, path, CallOrigin.at(peer, headers), error)

    async def start(self) -> None:
        """Connect to the scheduler. Call it on the loop that will serve requests."""
        reuse_large_buffers()
        await self.link.start()
        gc.freeze()  # Objects made at start-up live for ever, so the collector can skip them.

    def close(self) -> None:
        """Send the spans that are still queued. Call it just before the process exits."""
        self.inference.close()

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve(scope, receive, send)
        elif scope["type"] == "lifespan":
            await receive()
            await self.start()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            self.close()
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await send({"type": "websocket.close"})

    async def _serve(self, scope: Event, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], scope["headers"]
        is_metrics = self.is_metrics_port(scope["server"][1])
        try:
            if self.guard is not None and not is_metrics:
                self.guard.admit(path, headers)
            check_head(scope["raw_path"] + scope["query_string"], headers)
            body = await self._read_body(scope, receive)
        except Exception as error:
            self.note_refusal(scope["method"], path, scope.get("client"), headers, error)
            await _refuse(error, scope, receive, send)
            return
        sent_headers = scope.get(SENT_HEADERS) or headers
        scope[RECEIVED] = ReceivedRequest(body, sent_headers, receive, self.offloader)
        del body  # A route lets go of it once it has been decoded.
        routes: Any = self._metrics if is_metrics else self._api
        await routes(scope, _receive_empty_body, send)

    async def _read_body(self, scope: Event, receive: Receive) -> bytes | memoryview | Upload:
        uploads = self.uploads
        fields = dict(scope["headers"])
        # An ASGI server may pass on a body that is still compressed.
        if b"transfer-encoding" in fields:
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
                    if UPLOAD in event:
                        return cast(Upload, event[UPLOAD])
                    chunk, more = event.get("body", b""), event.get("more_body", False)
                    uploads.check_size(len(body) + len(chunk))
                    if not body and not more:
                        return bytes(chunk)
                    uploads.charge(len(chunk))
                    body += chunk
            return memoryview(body)
        except TimeoutError:
            raise uploads.timeout_error() from None
        finally:
            uploads.refund(len(body))


def _make_inference(settings: Settings, link: SchedulerLink, offloader: Offloader) -> Inference:
    tracing = tracing_of(settings, os.environ)
    if tracing.mode != OPENTELEMETRY:
        return Inference(settings, link, offloader)
    # OpenTelemetry is an optional dependency, and slow to import.
    from shoal.frontend.tracing.inference import TracingInference

    return TracingInference(settings, link, offloader, tracing)


async def _receive_empty_body() -> Event:
    """Falcon is shown an empty body, because routes take the real one from `ReceivedRequest`."""
    return {"type": "http.request"}


async def _refuse(error: Exception, scope: Event, receive: Receive, send: Send) -> None:
    """Answer at once, then discard whatever the client still sends."""
    reply = error_reply(error, scope["path"])
    headers = [*reply.raw_headers(), (b"connection", b"close")]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_S):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
