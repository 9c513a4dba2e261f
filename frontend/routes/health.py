"""Liveness and readiness. They are answered from the catalog, however busy the scheduler is."""

from falcon.asgi import Request, Response

from shoal.config.errors import ShoalError
from shoal.frontend.link import Link
from shoal.frontend.routes.exchange import Resource
from shoal.frontend.statuses import HttpError
from shoal.ipc.messages import CheckReady


class Live(Resource):
    async def on_get(self, request: Request, response: Response) -> None:
        response.content_type = None


class Ready(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_get(self, request: Request, response: Response) -> None:
        if not self._link.session().catalog.ready:
            raise HttpError(400, "the server is not ready")
        response.content_type = None


class ModelReady(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        catalog = self._link.session().catalog
        try:
            target = catalog.find(model, version)
        except ShoalError as error:
            raise HttpError(400, error.message) from None
        if target.trouble:
            raise HttpError(400, f"model {model!r} is not ready: {target.trouble}")
        if target.spec.has_ready_hook:
            answer = await self._link.session().ask(CheckReady(model, target.version))
            if answer.failure is not None:
                raise HttpError(400, answer.failure.message)
        response.content_type = None
