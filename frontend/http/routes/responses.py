"""Turns a model's responses into an HTTP reply: either one body, or server-sent events."""

import asyncio
from collections.abc import Callable
from typing import Final, Protocol

from falcon.asgi import Request, Response

from shoal.errors import Code, ShoalError
from shoal.frontend.http.routes.common import received_of
from shoal.frontend.statuses import error_reply

_EVENT_STREAM: Final = "text/event-stream; charset=utf-8"
_CHUNK_BYTES: Final = 64 << 10  # Waiting events are joined into chunks of about this size.
_MAX_COPIED_BYTES: Final = 1 << 20  # A larger event is sent as it is, in a chunk of its own.


class ResponseSource(Protocol):
    """The encoded responses to one request, such as a `ResponseStream` or an OpenAI completion."""

    @property
    def has_more_now(self) -> bool:
        """Whether `take` would return a response without waiting."""

    async def take(self) -> bytes | Exception | None:
        """Return the next response or error, or None after the last."""

    def cancel(self) -> None: ...


class ResponseReader:
    """Reads a request's responses for one client, and cancels the request if the client leaves."""

    def __init__(self, responses: ResponseSource, request: Request) -> None:
        self._responses = responses
        self._path = request.path
        self._disconnected = asyncio.ensure_future(received_of(request).disconnected())
        self._disconnected.add_done_callback(lambda _: responses.cancel())

    async def _next_or_raise(self) -> bytes | None:
        result = await self._responses.take()
        if isinstance(result, Exception):
            raise result
        return result

    async def single_response(self, model: str, code: Code, hint: str = "") -> bytes:
        """Return the only response. If there are none or several, raise with this code and hint."""
        try:
            only = await self._next_or_raise()
            if only is None or await self._next_or_raise() is not None:
                count = "no response" if only is None else "more than one response"
                raise ShoalError(f"model {model!r} gave {count}{hint and '; '}{hint}", code)
        finally:
            self.close()
        return only

    async def stream_to(self, response: Response) -> None:
        """Reply with events. An error before the first response is raised instead."""
        try:
            first = await self._next_or_raise()  # An error can still set the HTTP status.
        except BaseException:
            self.close()
            raise
        self._send_events(first, response)

    async def stream_with_errors_to(self, response: Response) -> None:
        """Reply with events. As in Triton, an initial error sets the status and is an event."""
        try:
            first = await self._responses.take()
        except BaseException:
            self.close()
            raise
        if isinstance(first, Exception):
            error = error_reply(first, self._path)
            first, response.status = error.body, error.status
            response.set_headers(error.headers)
        self._send_events(first, response)

    def _send_events(self, first: bytes | None, response: Response) -> None:
        response.content_type = _EVENT_STREAM
        response.set_header("Cache-Control", "no-cache")
        response.stream = _ServerSentEvents(first, self._responses, self._path, self.close)

    def close(self) -> None:
        self._responses.cancel()
        self._disconnected.cancel()


class _ServerSentEvents:
    """The body of a streamed reply. Falcon iterates over it, and then closes it."""

    def __init__(
        self, first: bytes | None, rest: ResponseSource, path: str, on_close: Callable[[], None]
    ) -> None:
        self._first = first
        self._rest = rest
        self._path = path
        self._on_close = on_close
        self._pieces: list[bytes] = []  # What is left to send of a large event, last piece first.

    def __aiter__(self) -> "_ServerSentEvents":
        return self

    async def __anext__(self) -> bytes:
        if self._pieces:
            return self._pieces.pop()
        responses, path = self._rest, self._path
        first, self._first = self._first, None
        chunk = bytearray()
        while (result := first or await responses.take()) is not None:
            first = None
            data = result if isinstance(result, bytes) else error_reply(result, path).body
            if len(data) > _MAX_COPIED_BYTES:
                self._pieces = [b"\n\n", data]
                return bytes(chunk + b"data: ")
            chunk += b"data: %s\n\n" % data
            if len(chunk) >= _CHUNK_BYTES or not responses.has_more_now:
                return bytes(chunk)
        raise StopAsyncIteration

    async def close(self) -> None:
        self._on_close()
