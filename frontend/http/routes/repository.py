"""Triton's model repository extension: index, load and unload."""

import base64
from typing import TypeVar

from falcon.asgi import Request, Response
from msgspec import Struct

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError, quote
from shoal.frontend.http.routes.common import (
    BaseResource,
    answer_json,
    origin_of,
    read_body,
    read_document,
)
from shoal.frontend.inference.codec.document import Parameters
from shoal.frontend.management.audit import Action, AuditedCall
from shoal.frontend.management.repository import load, read_index, unload
from shoal.frontend.scheduler_client.link import SchedulerLink

_Body = TypeVar("_Body")


class _IndexBody(Struct):
    ready: bool = False


class _ChangeBody(Struct):
    parameters: Parameters | None = None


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
            parameters = (await self._read(request, _ChangeBody)).parameters or {}
            await load(self._link, model, parameters, _read_file)


class UnloadResource(_RepositoryResource):
    async def on_post(self, request: Request, response: Response, model: str) -> None:
        with AuditedCall(Action.UNLOAD, origin_of(request), model=model):
            parameters = (await self._read(request, _ChangeBody)).parameters or {}
            await unload(self._link, model, parameters)


def _read_file(key: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise ShoalError(f"parameter {quote(key)} must be a string")
    try:
        return base64.b64decode("".join(value.split()), validate=True)
    except ValueError:
        raise ShoalError(f"parameter {quote(key)} is not valid base64") from None
