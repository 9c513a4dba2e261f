"""Liveness and readiness. A frontend answers them itself, from what the scheduler has told it."""

from falcon.asgi import Request, Response

from shoal.errors import Code, ShoalError
from shoal.frontend.http.routes.common import BaseResource
from shoal.frontend.management.health import why_not_ready
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.scheduler_client.segment_calls import STALLED
from shoal.frontend.statuses import HttpError


class LiveResource(BaseResource):
    async def on_get(self, request: Request, response: Response) -> None:
        response.content_type = None


class ReadyResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def on_get(self, request: Request, response: Response) -> None:
        session = self._link.session()
        if session.stalled:
            raise ShoalError(STALLED, Code.UNAVAILABLE)
        if not session.catalog.ready:
            raise HttpError(400, "the server is not ready")
        if session.allocation_error is not None:
            raise HttpError(400, f"the server is not ready: {session.allocation_error}")
        response.content_type = None


class ModelReadyResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def on_get(
        self, request: Request, response: Response, model: str, version: str = ""
    ) -> None:
        if (reason := await why_not_ready(self._link.session(), model, version)) is not None:
            raise HttpError(400, reason)
        response.content_type = None
