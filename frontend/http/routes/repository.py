"""Triton's model repository extension: index, load and unload."""

from typing import TypeVar

from falcon.asgi import Request, Response
from msgspec import Struct

from shoal.config.server.settings import Settings
from shoal.frontend.http.routes.common import (
    BaseResource,
    answer_json,
    open_body,
    origin_of,
    read_body,
)
from shoal.frontend.inference.codec.document import read_document
from shoal.frontend.management.audit import Action, AuditedCall
from shoal.frontend.management.load_bodies import ChangeBody, read_load
from shoal.frontend.management.repository import read_index, send_load, unload
from shoal.frontend.scheduler_client.link import SchedulerLink

_Body = TypeVar("_Body")


class _IndexBody(Struct):
    ready: bool = False


class _RepositoryResource(BaseResource):
    def __init__(self, settings: Settings, link: SchedulerLink) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._link = link

    async def _read(self, request: Request, form: type[_Body]) -> _Body:
        return read_document(await read_body(request, self._limit_bytes), form)


class IndexResource(_RepositoryResource):
    async def on_post(self, request: Request, response: Response) -> None:
        only_ready = (await self._read(request, _IndexBody)).ready
        answer_json(response, await read_index(self._link, only_ready))


class LoadResource(_RepositoryResource):
    async def on_post(self, request: Request, response: Response, model: str) -> None:
        with AuditedCall(Action.LOAD, origin_of(request), model=model):
            async with open_body(request, self._limit_bytes) as body:
                command = await read_load(model, body)
            await send_load(self._link, command)


class UnloadResource(_RepositoryResource):
    async def on_post(self, request: Request, response: Response, model: str) -> None:
        with AuditedCall(Action.UNLOAD, origin_of(request), model=model):
            parameters = (await self._read(request, ChangeBody)).parameters or {}
            await unload(self._link, model, parameters)
