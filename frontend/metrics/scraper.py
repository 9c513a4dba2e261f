"""Makes the text of one scrape, and lets scrapes that come together share it."""

import asyncio
from contextlib import suppress
from typing import Final

from shoal.config.server.metrics import metrics_config
from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.frontend.metrics.gpus import gpu_families
from shoal.frontend.metrics.models import add_reloads, add_version
from shoal.frontend.metrics.processes import Machine, Post, add_workers, posts_of
from shoal.frontend.metrics.server import add_server
from shoal.frontend.metrics.text import Exposition
from shoal.frontend.scheduler_client.link import Link
from shoal.ipc.messages.commands import GetMetrics
from shoal.ipc.reports.scrapes import MetricsPage, PageCursor

LIMIT_S: Final = 8  # Within the 10 s that Prometheus allows by default.


class Scraper:
    """One text is made at a time. Whoever asks meanwhile shares the next, so none is stale."""

    def __init__(self, settings: Settings, link: Link) -> None:
        self._link = link
        self._config = metrics_config(settings.metrics_config)
        self._gpu_readings = settings.allow_gpu_metrics
        self._machine = None
        if settings.allow_metrics and settings.allow_cpu_metrics:
            self._machine = Machine(settings.metrics_interval_ms / 1000)
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[bytes] | None = None

    async def text(self) -> bytes:
        if self._next is None:
            self._next = asyncio.create_task(self._in_turn())
        return await asyncio.shield(self._next)

    async def _in_turn(self) -> bytes:
        async with self._turn:
            self._next = None
            exposition = Exposition()
            try:
                async with asyncio.timeout(LIMIT_S):
                    posts = await self._add_pages(exposition)
            except TimeoutError:
                message = f"the scheduler did not give its metrics within {LIMIT_S} s"
                raise ShoalError(message, Code.UNAVAILABLE) from None
            return await asyncio.to_thread(self._finish, exposition, posts)

    async def _add_pages(self, exposition: Exposition) -> list[Post]:
        """The loop serves requests while each page is on its way."""
        posts: list[Post] = []
        start: PageCursor | None = PageCursor()
        while start is not None:
            page = (await self._link.ask(GetMetrics(start))).page
            self._add_page(exposition, page)
            posts += [post for version in page.versions for post in posts_of(version)]
            start = page.following
        return posts

    def _add_page(self, exposition: Exposition, page: MetricsPage) -> None:
        for version in page.versions:
            add_version(exposition, version, self._config)
        for model, reloads in page.reloads.items():
            add_reloads(exposition, model, reloads)
        if page.server is not None:
            add_server(exposition, page.server, self._link.session().catalog.ready)
            exposition.add_families(gpu_families(page.server.gpus, self._gpu_readings))
        exposition.add_families(page.families)
        exposition.settle()

    def _finish(self, exposition: Exposition, posts: list[Post]) -> bytes:
        add_workers(exposition, posts)
        if self._machine is not None:
            with suppress(OSError):  # /proc/meminfo is hidden.
                self._machine.add_to(exposition)
        return exposition.text()
