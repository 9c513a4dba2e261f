"""`/generate`, and `/generate_stream`, which answers with server-sent events."""

from falcon.asgi import Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import Code
from shoal.frontend.http.routes.exchange import Resource, exchange_of, read_body
from shoal.frontend.http.routes.reading import Reading
from shoal.frontend.inference.service import Inference
from shoal.frontend.statuses import JSON


class _GenerateResource(Resource):
    def __init__(self, settings: Settings, inference: Inference) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._inference = inference

    async def _start(self, request: Request, model: str, version: str) -> Reading:
        body = await read_body(request, self._limit_bytes)
        headers = exchange_of(request).headers
        return Reading(self._inference.generate(model, version, headers, body), request)


class Generate(_GenerateResource):
    async def on_post(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        reading = await self._start(request, model, version)
        response.data = await reading.only(model, Code.INVALID_ARG, "use /generate_stream for it")
        response.content_type = JSON


class GenerateStream(_GenerateResource):
    async def on_post(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        reading = await self._start(request, model, version)
        await reading.stream_with_errors_to(response)
