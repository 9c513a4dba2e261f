"""OpenAI's routes, under /v1."""

import time
from typing import Any

from falcon.asgi import App, Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import Code
from shoal.frontend.http.routes.common import (
    NAMED_MODEL,
    BaseResource,
    answer_json,
    open_body,
    received_of,
)
from shoal.frontend.http.routes.responses import ResponseReader
from shoal.frontend.inference.service import Inference
from shoal.frontend.openai.capabilities import describe_model, list_models
from shoal.frontend.openai.completions import read_completion_fields, start_completion
from shoal.frontend.openai.embeddings import Embeddings, read_embedding_call
from shoal.frontend.openai.model_requests import ModelRequests
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.statuses import JSON


def add_openai_routes(
    app: App[Any, Any], settings: Settings, link: SchedulerLink, inference: Inference
) -> None:
    models = _OpenAiModelsResource(link)
    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{model}", models)
    app.add_route("/v1/completions", _CompletionResource(settings, inference, is_chat=False))
    app.add_route("/v1/chat/completions", _CompletionResource(settings, inference, is_chat=True))
    app.add_route("/v1/embeddings", _EmbeddingsResource(settings, inference))


class _OpenAiModelsResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link
        # OpenAI's clients require a creation time for each model. Models have none, so all report
        # when this frontend started.
        self._created_s = int(time.time())

    async def on_get(self, request: Request, response: Response, model: str | None = None) -> None:
        catalog = self._link.session().catalog
        if model:
            answer_json(response, describe_model(catalog, model, self._created_s))
        else:
            answer_json(response, list_models(catalog, self._created_s))


class _OpenAiInferResource(BaseResource):
    """The base of the routes that run a model."""

    def __init__(self, settings: Settings, inference: Inference) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._inference = inference

    def _requests_to(self, model: str, request: Request) -> ModelRequests:
        request.scope[NAMED_MODEL] = model
        return ModelRequests(self._inference, model, received_of(request).headers)

    async def _answer(self, reader: ResponseReader, model: str, response: Response) -> None:
        response.data = await reader.single_response(model, Code.INTERNAL)
        response.content_type = JSON


class _CompletionResource(_OpenAiInferResource):
    def __init__(self, settings: Settings, inference: Inference, is_chat: bool) -> None:
        super().__init__(settings, inference)
        self._is_chat = is_chat

    async def on_post(self, request: Request, response: Response) -> None:
        async with open_body(request, self._limit_bytes) as body:
            fields = await read_completion_fields(body, self._is_chat)
            requests = self._requests_to(fields["model"], request)
            completion = await start_completion(requests, fields, body, self._is_chat)
        reader = ResponseReader(completion, request)
        if fields.get("stream"):
            await reader.stream_to(response)
        else:
            await self._answer(reader, fields["model"], response)


class _EmbeddingsResource(_OpenAiInferResource):
    async def on_post(self, request: Request, response: Response) -> None:
        async with open_body(request, self._limit_bytes) as body:
            call = await read_embedding_call(body)
        model = call.result.model
        embeddings = Embeddings(self._requests_to(model, request), call)
        await self._answer(ResponseReader(embeddings, request), model, response)
