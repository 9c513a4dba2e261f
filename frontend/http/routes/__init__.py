"""The Falcon applications: one for the API's port, and one for the metrics port.

This module maps each URL to a resource. The resources are thin: they read the request with the
helpers in `common`, call `inference`, `openai`, `management` or `metrics`, and write the result.
Those that may stream use `responses`. A resource raises to fail, and `_answer_error` makes the
reply.

A new route also needs its API group in `guard`, which checks access before any route runs.
"""

from typing import Any

import falcon
from falcon.asgi import App, Request, Response

from shoal.config.server.settings import Settings
from shoal.errors import quote
from shoal.frontend.http.routes import health, metadata, repository
from shoal.frontend.http.routes.generate import GenerateResource, GenerateStreamResource
from shoal.frontend.http.routes.infer import InferResource
from shoal.frontend.http.routes.log_settings import LogSettingsResource
from shoal.frontend.http.routes.metrics import MetricsResource
from shoal.frontend.http.routes.openai import add_openai_routes
from shoal.frontend.http.routes.shared_memory import add_shared_memory_routes
from shoal.frontend.http.routes.trace_settings import TraceSettingsResource
from shoal.frontend.inference.service import Inference
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.statuses import HttpError, error_reply


def inference_routes(
    settings: Settings, link: SchedulerLink, inference: Inference
) -> App[Any, Any]:
    app = _new_app()
    app.add_route("/v2", metadata.ServerMetadataResource(settings))
    app.add_route("/v2/health/live", health.LiveResource())
    app.add_route("/v2/health/ready", health.ReadyResource(link))
    app.add_route("/v2/logging", LogSettingsResource(settings, link))
    app.add_route("/v2/models/stats", metadata.StatisticsResource(link))
    app.add_route("/v2/trace/setting", TraceSettingsResource(settings, link))
    for path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        app.add_route(path, metadata.ModelMetadataResource(link))
        app.add_route(f"{path}/config", metadata.ModelConfigResource(link))
        app.add_route(f"{path}/ready", health.ModelReadyResource(link))
        app.add_route(f"{path}/stats", metadata.StatisticsResource(link))
        app.add_route(f"{path}/trace/setting", TraceSettingsResource(settings, link))
        app.add_route(f"{path}/infer", InferResource(settings, inference))
        app.add_route(f"{path}/generate", GenerateResource(settings, inference))
        app.add_route(f"{path}/generate_stream", GenerateStreamResource(settings, inference))
    app.add_route("/v2/repository/index", repository.IndexResource(settings, link))
    app.add_route("/v2/repository/models/{model}/load", repository.LoadResource(settings, link))
    app.add_route("/v2/repository/models/{model}/unload", repository.UnloadResource(settings, link))
    add_shared_memory_routes(app, settings, link)
    add_openai_routes(app, settings, link, inference)
    return app


def metrics_routes(settings: Settings, link: SchedulerLink) -> App[Any, Any]:
    app = _new_app()
    app.add_route("/metrics", MetricsResource(settings, link))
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
