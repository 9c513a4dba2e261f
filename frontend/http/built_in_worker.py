"""Gunicorn's built-in worker class, with Shoal's TLS and a few mends.

Its own TLS would cover the metrics port too, and serve in the clear if a file failed to load.
"""

import asyncio
from typing import Any

import uvloop
from gunicorn.asgi.parser import InvalidRequestLine
from gunicorn.asgi.protocol import ASGIProtocol
from gunicorn.workers.gasgi import ASGIWorker

from shoal.errors import ShoalError
from shoal.frontend.http.worker.bridge import split_target


class BuiltInWorker(ASGIWorker):  # type: ignore[misc]
    def _setup_event_loop(self) -> None:
        worker = self

        class Loop(uvloop.Loop):
            async def create_server(self, factory: Any, *, sock: Any, **options: Any) -> Any:  # type: ignore[override]
                factory = worker.asgi.protocol_for(sock, lambda: _Protocol(worker))
                return await super().create_server(factory, sock=sock, **options)

        self.loop = Loop()
        asyncio.set_event_loop(self.loop)


class _Protocol(ASGIProtocol):  # type: ignore[misc]
    def _on_headers_complete(self) -> Any:
        """Gunicorn would take the whole of an absolute URL for the path."""
        skips_body = super()._on_headers_complete()
        request = self._current_request
        if not request.raw_path.startswith(b"/"):
            try:
                request.path, request.raw_path, _ = split_target(request.uri.encode("latin-1"))
            except ShoalError as error:
                raise InvalidRequestLine(error.message) from None
        return skips_body

    def _send_response_start(
        self, status: int, headers: Any, request: Any, close: bool = False
    ) -> None:
        """Gunicorn would go on to run pipelined requests, whose client expects no reply."""
        if (b"connection", b"close") in headers:
            self._keepalive = 0
        super()._send_response_start(status, headers, request, close)

    def _handle_h1c_exception(self, error: Exception) -> bool:
        """Gunicorn asks this about any error of its parsers that it has not expected."""
        if super()._handle_h1c_exception(error):
            return True
        if type(error) is not ValueError:  # That is `int`, on a length of thousands of digits.
            return False
        self._send_error_response(400, "Invalid Content-Length value")
        self._close_transport()
        return True
