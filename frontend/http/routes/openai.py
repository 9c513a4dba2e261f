"""OpenAI's routes, under /v1."""

import time
from collections.abc import Callable
from typing import Any

from falcon.asgi import App, Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import Code
from shoal.frontend.http.routes.exchange import (
    NAMED_MODEL,
    Resource,
    answer_json,
    exchange_of,
    read_body,
)
from shoal.frontend.http.routes.reading import Reading, Responses
from shoal.frontend.inference.service import Inference
from shoal.frontend.openai.abilities import describe_model, list_models
from shoal.frontend.openai.calls import Calls
from shoal.frontend.openai.completions import Completion
from shoal.frontend.openai.embeddings import Embeddings
from shoal.frontend.openai.fields import Fields, read_chat, read_completion, read_embedding
from shoal.frontend.scheduler_client.link import Link
from shoal.frontend.statuses import JSON


def add_openai_routes(
    app: App[Any, Any], settings: Settings, link: Link, inference: Inference
) -> None:
    models = _Models(link)
    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{model}", models)
    app.add_route("/v1/completions", _Infer(settings, inference, read_completion, Completion))
    app.add_route("/v1/chat/completions", _Infer(settings, inference, read_chat, Completion))
    app.add_route("/v1/embeddings", _Infer(settings, inference, read_embedding, Embeddings))


class _Models(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link
        self._created_s = int(time.time())  # Clients need a time, and a model has none of its own.

    async def on_get(self, request: Request, response: Response, model: str | None = None) -> None:
        catalog = self._link.session().catalog
        if model:
            answer_json(response, describe_model(catalog, model, self._created_s))
        else:
            answer_json(response, list_models(catalog, self._created_s))


class _Infer(Resource):
    def __init__(
        self,
        settings: Settings,
        inference: Inference,
        read: Callable[[bytes], Fields],
        start: Callable[[Calls, Fields], Responses],
    ) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._inference = inference
        self._read = read
        self._start = start

    async def on_post(self, request: Request, response: Response) -> None:
        fields = self._read(await read_body(request, self._limit_bytes))
        model = request.scope[NAMED_MODEL] = fields["model"]
        calls = Calls(self._inference, model, exchange_of(request).headers)
        reading = Reading(self._start(calls, fields), request)
        if fields.get("stream"):
            await reading.stream_to(response)
        else:
            response.data = await reading.only(model, Code.INTERNAL)
            response.content_type = JSON
