"""The routes for the server's metadata, and for a model's metadata, config and statistics."""

from falcon.asgi import Request, Response

from shoal.config.server.settings import Settings
from shoal.frontend.http.routes.common import BaseResource, answer_json
from shoal.frontend.management.metadata import describe_model, describe_server
from shoal.frontend.management.statistics import read_statistics, resolve_version
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.statuses import JSON


class ServerMetadataResource(BaseResource):
    def __init__(self, settings: Settings) -> None:
        self._document = describe_server(settings)

    async def on_get(self, request: Request, response: Response) -> None:
        answer_json(response, self._document)


class ModelMetadataResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        answer_json(response, describe_model(self._link.session().catalog, model, version))


class ModelConfigResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        response.text = self._link.session().catalog.find(model, version).spec.config_json
        response.content_type = JSON


class StatisticsResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str = "", version: str = ""
    ) -> None:
        version = resolve_version(self._link.session().catalog, model, version)
        answer_json(response, {"model_stats": await read_statistics(self._link, model, version)})
