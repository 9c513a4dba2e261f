"""OpenAI's routes, under /v1."""

import time
from collections.abc import Callable
from typing import Any

from falcon.asgi import App, Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import Code
from shoal.frontend.http.routes.common import (
    NAMED_MODEL,
    BaseResource,
    answer_json,
    read_body,
    received_of,
)
from shoal.frontend.http.routes.responses import ResponseReader, ResponseSource
from shoal.frontend.inference.service import Inference
from shoal.frontend.openai.capabilities import describe_model, list_models
from shoal.frontend.openai.completions import Completion
from shoal.frontend.openai.embeddings import Embeddings
from shoal.frontend.openai.fields import Fields, read_chat, read_completion, read_embedding
from shoal.frontend.openai.model_requests import ModelRequests
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.statuses import JSON


def add_openai_routes(
    app: App[Any, Any], settings: Settings, link: SchedulerLink, inference: Inference
) -> None:
    models = _OpenAiModelsResource(link)
    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{model}", models)
    app.add_route(
        "/v1/completions", _OpenAiInferResource(settings, inference, read_completion, Completion)
    )
    app.add_route(
        "/v1/chat/completions", _OpenAiInferResource(settings, inference, read_chat, Completion)
    )
    app.add_route(
        "/v1/embeddings", _OpenAiInferResource(settings, inference, read_embedding, Embeddings)
    )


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
    """A route that runs a model. `read` parses the body, and `start` begins the inference."""

    def __init__(
        self,
        settings: Settings,
        inference: Inference,
        read: Callable[[bytes], Fields],
        start: Callable[[ModelRequests, Fields], ResponseSource],
    ) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._inference = inference
        self._read = read
        self._start = start

    async def on_post(self, request: Request, response: Response) -> None:
        fields = self._read(await read_body(request, self._limit_bytes))
        model = request.scope[NAMED_MODEL] = fields["model"]
        calls = ModelRequests(self._inference, model, received_of(request).headers)
        reader = ResponseReader(self._start(calls, fields), request)
        if fields.get("stream"):
            await reader.stream_to(response)
        else:
            response.data = await reader.single_response(model, Code.INTERNAL)
            response.content_type = JSON
