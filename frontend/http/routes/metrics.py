"""Prometheus metrics, rendered at each scrape from the scheduler's counters."""

from typing import Final

from falcon.asgi import Request, Response

from shoal.config.server.settings import Settings
from shoal.frontend.http.routes.exchange import Resource
from shoal.frontend.metrics.scraper import Scraper
from shoal.frontend.scheduler_client.link import Link

_CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"


class Metrics(Resource):
    def __init__(self, settings: Settings, link: Link) -> None:
        self._scraper = Scraper(settings, link)

    async def on_get(self, request: Request, response: Response) -> None:
        response.data = await self._scraper.text()
        response.content_type = _CONTENT_TYPE
