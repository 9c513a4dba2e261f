"""Triton's trace extension: reads and changes the trace settings of the server or of a model."""

from falcon.asgi import Request, Response

from shoal.config.server.restrictions import HTTP
from shoal.config.server.settings import Settings
from shoal.frontend.http.routes.common import (
    BaseResource,
    answer_json,
    origin_of,
    read_body,
)
from shoal.frontend.inference.codec.document import read_document
from shoal.frontend.management.audit import Action, AuditedCall, SettingsPolicy
from shoal.frontend.management.trace_settings import change_trace_settings, read_trace_changes
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.ipc.messages.commands import SetTracing


class TraceSettingsResource(BaseResource):
    """All versions of a model share their trace settings, so `version` is ignored."""

    def __init__(self, settings: Settings, link: SchedulerLink) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._link = link
        self._policy = SettingsPolicy(settings, HTTP)

    async def on_get(
        self, request: Request, response: Response, model: str = "", version: str = ""
    ) -> None:
        await self._answer(response, SetTracing(model))

    async def on_post(
        self, request: Request, response: Response, model: str = "", version: str = ""
    ) -> None:
        with AuditedCall(Action.TRACE_SETTINGS, origin_of(request), model=model) as call:
            document = read_document(await read_body(request, self._limit_bytes), object)
            self._policy.admit(call, document)
            await self._answer(response, SetTracing(model, read_trace_changes(document)))

    async def _answer(self, response: Response, command: SetTracing) -> None:
        answer_json(response, await change_trace_settings(self._link, command))
