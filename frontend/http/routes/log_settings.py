"""Triton's logging extension: read and change what every process logs."""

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
from shoal.frontend.management.log_settings import change_log_settings
from shoal.frontend.scheduler_client.link import SchedulerLink


class LogSettingsResource(BaseResource):
    def __init__(self, settings: Settings, link: SchedulerLink) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._link = link
        self._policy = SettingsPolicy(settings, HTTP)

    async def on_get(self, request: Request, response: Response) -> None:
        answer_json(response, await change_log_settings(self._link, {}))

    async def on_post(self, request: Request, response: Response) -> None:
        with AuditedCall(Action.LOG_SETTINGS, origin_of(request)) as call:
            document = read_document(await read_body(request, self._limit_bytes), object)
            self._policy.admit(call, document)
            answer_json(response, await change_log_settings(self._link, document))
