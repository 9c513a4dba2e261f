"""Falcon's routes."""

from typing import Any

import falcon
from falcon.asgi import App, Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import quote
from shoal.frontend.http.routes import health, metadata, repository
from shoal.frontend.http.routes.generate import Generate, GenerateStream
from shoal.frontend.http.routes.infer import Infer
from shoal.frontend.http.routes.log_settings import Logging
from shoal.frontend.http.routes.metrics import Metrics
from shoal.frontend.http.routes.openai import add_openai_routes
from shoal.frontend.http.routes.shared_memory import add_shared_memory_routes
from shoal.frontend.http.routes.statistics import Statistics
from shoal.frontend.http.routes.trace_settings import TraceSettings
from shoal.frontend.inference.service import Inference
from shoal.frontend.scheduler_client.link import Link
from shoal.frontend.statuses import HttpError, error_reply


def inference_routes(settings: Settings, link: Link, inference: Inference) -> App[Any, Any]:
    app = _new_app()
    app.add_route("/v2", metadata.Server(settings))
    app.add_route("/v2/health/live", health.Live())
    app.add_route("/v2/health/ready", health.Ready(link))
    app.add_route("/v2/logging", Logging(settings, link))
    app.add_route("/v2/models/stats", Statistics(link))
    app.add_route("/v2/trace/setting", TraceSettings(settings, link))
    for path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        app.add_route(path, metadata.Model(link))
        app.add_route(f"{path}/config", metadata.Config(link))
        app.add_route(f"{path}/ready", health.ModelReady(link))
        app.add_route(f"{path}/stats", Statistics(link))
        app.add_route(f"{path}/trace/setting", TraceSettings(settings, link))
        app.add_route(f"{path}/infer", Infer(settings, inference))
        app.add_route(f"{path}/generate", Generate(settings, inference))
        app.add_route(f"{path}/generate_stream", GenerateStream(settings, inference))
    app.add_route("/v2/repository/index", repository.Index(settings, link))
    app.add_route("/v2/repository/models/{model}/load", repository.Load(settings, link))
    app.add_route("/v2/repository/models/{model}/unload", repository.Unload(settings, link))
    add_shared_memory_routes(app, settings, link)
    add_openai_routes(app, settings, link, inference)
    return app


def metrics_routes(settings: Settings, link: Link) -> App[Any, Any]:
    app = _new_app()
    app.add_route("/metrics", Metrics(settings, link))
    return app


def _new_app() -> App[Any, Any]:
    app: App[Any, Any] = App()
    app.add_error_handler(Exception, _answer_error)
    app.add_error_handler(falcon.HTTPError, _answer_error)  # In place of Falcon's own.
    return app


async def _answer_error(request: Request, response: Response, error: Exception, _: Any) -> None:
    if isinstance(error, falcon.HTTPError):
        response.set_headers(error.headers or {})
        problem = {404: "there is no route", 405: f"{request.method} is not allowed on"}
        message = f"{problem.get(error.status_code, error.title)} {quote(request.path)}"
        error = HttpError(error.status_code, message)
    reply = error_reply(error, request.path)
    response.status = reply.status
    response.set_headers(reply.headers)
    response.data = reply.body
