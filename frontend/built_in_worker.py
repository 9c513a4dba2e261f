"""Gunicorn's built-in worker class, with Shoal's TLS and two mends.

Its own TLS would cover the metrics port too, and serve in the clear if a file failed to load.
"""

import asyncio
from typing import Any

import uvloop
from gunicorn.asgi.protocol import ASGIProtocol
from gunicorn.workers.gasgi import ASGIWorker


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
