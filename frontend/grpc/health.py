"""The standard health service, `grpc.health.v1.Health`.

As in Triton, it gives the server's readiness, whichever service is named.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, Final

from shoal.frontend.grpc.schemas import HealthCheckResponse
from shoal.frontend.management.health import is_server_ready
from shoal.frontend.scheduler_client.link import SchedulerLink

_WATCH_INTERVAL_S: Final = 0.1


class HealthHandlers:
    """The handlers of `Check` and `Watch`."""

    def __init__(self, link: SchedulerLink) -> None:
        self._link = link
        # What wakes each waiting watch, with the status that it last sent and its `is_stopping`.
        self._waiting: dict[asyncio.Event, tuple[bool, Callable[[], bool]]] = {}
        self._polling = False

    async def Check(self, request: Any) -> Any:
        return _response(is_server_ready(self._link))

    async def Watch(self, request: Any, is_stopping: Callable[[], bool]) -> AsyncIterator[Any]:
        """Yield the status now, and again whenever it changes, until the frontend stops."""
        last = None
        while True:
            stopping = is_stopping()
            if (serving := not stopping and is_server_ready(self._link)) != last:
                last = serving
                yield _response(serving)
            if stopping:
                return
            await self._wait_for_change(serving, is_stopping)

    async def _wait_for_change(self, serving: bool, is_stopping: Callable[[], bool]) -> None:
        """All watches share one timer, since there may be thousands."""
        changed = asyncio.Event()
        self._waiting[changed] = serving, is_stopping
        if not self._polling:
            self._poll()
        try:
            await changed.wait()
        finally:
            del self._waiting[changed]

    def _poll(self) -> None:
        is_ready = is_server_ready(self._link)
        for changed, (serving, is_stopping) in self._waiting.items():
            if serving != is_ready or is_stopping():
                changed.set()
        self._polling = bool(self._waiting)
        if self._polling:
            asyncio.get_running_loop().call_later(_WATCH_INTERVAL_S, self._poll)


def _response(serving: bool) -> Any:
    return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
