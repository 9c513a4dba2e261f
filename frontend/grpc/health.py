"""The standard health service, `grpc.health.v1.Health`.

As in Triton, it gives the server's readiness, whichever service is named.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Final

from grpc_health.v1.health_pb2 import HealthCheckResponse

from shoal.frontend.management.health import is_server_ready
from shoal.frontend.scheduler_client.link import SchedulerLink

_WATCH_INTERVAL_S: Final = 0.1


class HealthHandlers:
    """The handlers of `Check` and `Watch`."""

    def __init__(self, link: SchedulerLink) -> None:
        self._link = link
        self._stopping = False

    def stopping(self) -> None:
        """End every watch, which would otherwise hold up the frontend's exit."""
        self._stopping = True

    async def Check(self, request: Any, context: Any) -> Any:
        return self._response()

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        """Yield the status now, and again whenever it changes."""
        last = None
        while True:
            stopping = self._stopping
            if (response := self._response()) != last:
                last = response
                yield response
            if stopping:
                return
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def _response(self) -> Any:
        serving = not self._stopping and is_server_ready(self._link)
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
