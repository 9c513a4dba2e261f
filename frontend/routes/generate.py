"""`/generate`, and `/generate_stream`, which answers with server-sent events."""

import asyncio
from typing import Final

from falcon.asgi import Request, Response

from shoal.config.errors import Code, ShoalError
from shoal.config.settings import Settings
from shoal.frontend.inference import Inference
from shoal.frontend.response_stream import ResponseStream
from shoal.frontend.routes.exchange import Resource, exchange_of, read_body
from shoal.frontend.statuses import JSON, error_reply

_EVENT_STREAM: Final = "text/event-stream; charset=utf-8"
_CHUNK_BYTES: Final = 64 << 10  # Events that are waiting are joined up to about this.


class _Reading:
    """A stream of responses that ends when the client hangs up."""

    def __init__(self, responses: ResponseStream, request: Request) -> None:
        self.responses = responses
        self._hang_up = asyncio.ensure_future(exchange_of(request).hang_up())
        self._hang_up.add_done_callback(lambda _: responses.cancel())

    async def next_or_raise(self) -> bytes | None:
        result = await self.responses.take()
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self.responses.cancel()
        self._hang_up.cancel()


class _Events:
    """The body of the reply, as Falcon iterates and then closes it."""

    def __init__(self, first: bytes | None, reading: _Reading) -> None:
        self._first = first
        self._reading = reading

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> bytes:
        responses = self._reading.responses
        first, self._first = self._first, None
        chunk = bytearray()
        while (result := first or await responses.take()) is not None:
            first = None
            chunk += b"data: %s\n\n" % (
                result if isinstance(result, bytes) else error_reply(result).body
            )
            if len(chunk) >= _CHUNK_BYTES or not responses.has_more_now:
                return bytes(chunk)
        raise StopAsyncIteration

    async def close(self) -> None:
        self._reading.close()


class _GenerateResource(Resource):
    def __init__(self, settings: Settings, inference: Inference) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._inference = inference

    async def _start(self, request: Request, model: str, version: str) -> _Reading:
        body = await read_body(request, self._limit_bytes)
        headers = exchange_of(request).headers
        return _Reading(self._inference.generate(model, version, headers, body), request)


class Generate(_GenerateResource):
    async def on_post(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        reading = await self._start(request, model, version)
        try:
            only = await reading.next_or_raise()
            if only is None or await reading.next_or_raise() is not None:
                count = "no response" if only is None else "more than one response"
                message = f"model {model!r} gave {count}; use /generate_stream for it"
                raise ShoalError(message, Code.INVALID_ARG)
        finally:
            reading.close()
        response.content_type = JSON
        response.data = only


class GenerateStream(_GenerateResource):
    async def on_post(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        reading = await self._start(request, model, version)
        try:
            first = await reading.next_or_raise()  # Until then, an error can have its own status.
        except BaseException:
            reading.close()
            raise
        response.content_type = _EVENT_STREAM
        response.set_header("Cache-Control", "no-cache")
        response.stream = _Events(first, reading)
