"""Adds the access log to a connection.

This is a subclass so that a server without `--access-log` spends nothing on it.
"""

import asyncio

from shoal.frontend.access_log import HttpAccessRecord, current_access
from shoal.frontend.http.worker.connection import HttpConnection
from shoal.frontend.http.worker.reader import HttpRequest
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.parameters import Headers

_STATUS = slice(len("HTTP/1.1 "), len("HTTP/1.1 200"))  # Where the status is in a reply's head.


class LoggedConnection(HttpConnection):
    _access: HttpAccessRecord | None = None  # The record of the request being answered.
    # The record of a request that was refused after its head had arrived. It is answered after all
    # earlier requests.
    _refused: HttpAccessRecord | None = None
    _client: object = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = transport.get_extra_info("peername")
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._log()
        super().connection_lost(exc)

    def refuse(self, error: Exception) -> None:
        if (request := self._reader.unfinished) is not None:
            self._refused = self._begin(request)
        super().refuse(error)

    def begin_stream(self, status: int, headers: Headers) -> None:
        if self._access is not None:
            self._access.status = status
        super().begin_stream(status, headers)

    async def write_chunk(self, data: bytes) -> None:
        if self._access is not None:
            self._access.response_bytes += len(data)
        await super().write_chunk(data)

    def _begin(self, request: HttpRequest) -> HttpAccessRecord:
        return HttpAccessRecord(self._client, request.method.decode("latin-1"), request.target)

    def _start(self, request: HttpRequest) -> None:
        body = request.body
        self._access = self._begin(request)
        self._access.request_bytes = len(body.view if isinstance(body, Upload) else body)
        token = current_access.set(self._access)  # An `AsgiCall`'s task inherits the context.
        try:
            super()._start(request)
        finally:
            current_access.reset(token)

    def _send(self, head: bytes, body: bytes) -> None:
        if not self.transport.is_closing():
            # A request that was refused before its head was complete has no record yet.
            access = self._access = (
                self._access or self._refused or HttpAccessRecord(self._client, "", b"")
            )
            access.status, access.response_bytes = int(head[_STATUS]), len(body)
        super()._send(head, body)

    def _replied(self, keep_alive: bool) -> None:
        self._log()
        super()._replied(keep_alive)

    def _log(self) -> None:
        access, self._access = self._access, None
        if access is not None:
            access.log()
