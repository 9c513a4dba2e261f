"""Answering from a stream of responses, whole or as server-sent events, until the client goes."""

import asyncio
from typing import Final, Protocol

from falcon.asgi import Request, Response

from shoal.errors import Code, ShoalError
from shoal.frontend.http.routes.exchange import exchange_of
from shoal.frontend.statuses import error_reply

_EVENT_STREAM: Final = "text/event-stream; charset=utf-8"
_CHUNK_BYTES: Final = 64 << 10  # Events that are waiting are joined up to about this.


class Responses(Protocol):
    @property
    def has_more_now(self) -> bool: ...

    async def take(self) -> bytes | Exception | None:
        """The next response or error, or None after the last."""

    def cancel(self) -> None: ...


class Reading:
    """A stream of responses that ends when the client hangs up."""

    def __init__(self, responses: Responses, request: Request) -> None:
        self.responses = responses
        self.path = request.path
        self._hang_up = asyncio.ensure_future(exchange_of(request).hang_up())
        self._hang_up.add_done_callback(lambda _: responses.cancel())

    async def next_or_raise(self) -> bytes | None:
        result = await self.responses.take()
        if isinstance(result, Exception):
            raise result
        return result

    async def only(self, model: str, code: Code, hint: str = "") -> bytes:
        """Raises, with this code and mend, unless there is exactly one response."""
        try:
            only = await self.next_or_raise()
            if only is None or await self.next_or_raise() is not None:
                count = "no response" if only is None else "more than one response"
                raise ShoalError(f"model {model!r} gave {count}{hint and '; '}{hint}", code)
        finally:
            self.close()
        return only

    async def stream_to(self, response: Response) -> None:
        try:
            first = await self.next_or_raise()  # Until then, an error can have its own status.
        except BaseException:
            self.close()
            raise
        self._send_events(first, response)

    async def stream_with_errors_to(self, response: Response) -> None:
        """As Triton does it: a first response that is an error sets the status, and is an event."""
        try:
            first = await self.responses.take()
        except BaseException:
            self.close()
            raise
        if isinstance(first, Exception):
            error = error_reply(first, self.path)
            first, response.status = error.body, error.status
            response.set_headers(error.headers)
        self._send_events(first, response)

    def _send_events(self, first: bytes | None, response: Response) -> None:
        response.content_type = _EVENT_STREAM
        response.set_header("Cache-Control", "no-cache")
        response.stream = _Events(first, self)

    def close(self) -> None:
        self.responses.cancel()
        self._hang_up.cancel()


class _Events:
    """The body of the reply, as Falcon iterates and then closes it."""

    def __init__(self, first: bytes | None, reading: Reading) -> None:
        self._first = first
        self._reading = reading

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> bytes:
        responses, path = self._reading.responses, self._reading.path
        first, self._first = self._first, None
        chunk = bytearray()
        while (result := first or await responses.take()) is not None:
            first = None
            chunk += b"data: %s\n\n" % (
                result if isinstance(result, bytes) else error_reply(result, path).body
            )
            if len(chunk) >= _CHUNK_BYTES or not responses.has_more_now:
                return bytes(chunk)
        raise StopAsyncIteration

    async def close(self) -> None:
        self._reading.close()
