"""What the server and its models say about themselves."""

from falcon.asgi import Request, Response

from shoal.config.server.settings import Settings
from shoal.frontend.http.routes.exchange import Resource, answer_json
from shoal.frontend.management.metadata import describe_model, describe_server
from shoal.frontend.scheduler_client.link import Link
from shoal.frontend.statuses import JSON


class Server(Resource):
    def __init__(self, settings: Settings) -> None:
        self._document = describe_server(settings)

    async def on_get(self, request: Request, response: Response) -> None:
        answer_json(response, self._document)


class Model(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        answer_json(response, describe_model(self._link.session().catalog, model, version))


class Config(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        response.text = self._link.session().catalog.find(model, version).spec.config_json
        response.content_type = JSON
