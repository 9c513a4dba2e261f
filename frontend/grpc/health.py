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
            await asyncio.sleep(_WATCH_INTERVAL_S)


def _response(serving: bool) -> Any:
    return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
