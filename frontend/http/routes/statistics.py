"""Triton's statistics extension."""

from falcon.asgi import Request, Response

from shoal.frontend.http.routes.exchange import Resource, answer_json
from shoal.frontend.management.statistics import check_choice, read_statistics
from shoal.frontend.scheduler_client.link import Link


class Statistics(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str = "", version: str = ""
    ) -> None:
        version = check_choice(self._link.session().catalog, model, version)
        answer_json(response, {"model_stats": await read_statistics(self._link, model, version)})
