"""Prometheus metrics, rendered at each scrape from the scheduler's counters."""

from typing import Final

from falcon.asgi import Request, Response

from shoal.config.server.settings import Settings
from shoal.frontend.http.routes.common import BaseResource
from shoal.frontend.metrics.scraper import Scraper
from shoal.frontend.scheduler_client.link import SchedulerLink

_CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"


class MetricsResource(BaseResource):
    def __init__(self, settings: Settings, link: SchedulerLink) -> None:
        self._scraper = Scraper(settings, link)

    async def on_get(self, request: Request, response: Response) -> None:
        response.data = await self._scraper.text()
        response.content_type = _CONTENT_TYPE
