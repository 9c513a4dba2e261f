"""The `/infer` route, for requests that do not take the worker's fast path.

Those are mostly compressed requests, and those that ask for a compressed reply.
"""

import asyncio

from falcon.asgi import Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.frontend.http.routes.common import BaseResource, open_body, received_of
from shoal.frontend.inference.codec.compression import choose_encoding
from shoal.frontend.inference.codec.reply import BINARY, EncodedReply
from shoal.frontend.inference.codec.request import JSON_LENGTH
from shoal.frontend.inference.service import Inference
from shoal.frontend.statuses import JSON


class InferResource(BaseResource):
    def __init__(self, settings: Settings, inference: Inference) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._inference = inference

    async def on_post(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        encoding = choose_encoding(request.get_header("Accept-Encoding") or "")
        reply = await self._infer(request, model, version, encoding)
        if encoding:
            response.set_header("Content-Encoding", encoding)
        if reply.json_length is not None:
            response.set_header(JSON_LENGTH, str(reply.json_length))
        response.content_type = JSON if reply.json_length is None else BINARY
        response.data = reply.body

    async def _infer(
        self, request: Request, model: str, version: str, encoding: str | None
    ) -> EncodedReply:
        received = received_of(request)
        outcome: asyncio.Future[EncodedReply | Exception] = asyncio.Future()

        def settle(result: EncodedReply | Exception) -> None:
            if not outcome.done():
                outcome.set_result(result)

        async with open_body(request, self._limit_bytes) as body:
            call = self._inference.infer(
                model,
                version,
                received.headers,
                request.get_header(JSON_LENGTH),
                body.upload,
                settle,
                body.inflate_bytes,
                encoding,
            )
        disconnected = asyncio.ensure_future(received.disconnected())
        disconnected.add_done_callback(lambda _: settle(ShoalError("cancelled", Code.CANCELLED)))
        try:
            result = await outcome
        finally:
            call.cancel()  # This does nothing if the request has been answered.
            disconnected.cancel()
        if isinstance(result, Exception):
            raise result
        return result
