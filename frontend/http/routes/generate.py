"""`/generate`, and `/generate_stream`, which answers with server-sent events."""

from falcon.asgi import Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import Code
from shoal.frontend.http.routes.common import BaseResource, open_body, received_of
from shoal.frontend.http.routes.responses import ResponseReader
from shoal.frontend.inference.service import Inference
from shoal.frontend.statuses import JSON


class _BaseGenerateResource(BaseResource):
    def __init__(self, settings: Settings, inference: Inference) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._inference = inference

    async def _start(self, request: Request, model: str, version: str) -> ResponseReader:
        headers = received_of(request).headers
        async with open_body(request, self._limit_bytes) as body:
            responses = await self._inference.generate(model, version, headers, body)
        return ResponseReader(responses, request)


class GenerateResource(_BaseGenerateResource):
    async def on_post(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        reader = await self._start(request, model, version)
        response.data = await reader.single_response(
            model, Code.INVALID_ARG, "use /generate_stream for it"
        )
        response.content_type = JSON


class GenerateStreamResource(_BaseGenerateResource):
    async def on_post(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        reader = await self._start(request, model, version)
        await reader.stream_with_errors_to(response)
