"""Triton's model repository extension: index, load and unload."""

import base64
from typing import Any, Final, TypeVar

import msgspec
from falcon.asgi import Request, Response
from msgspec import Struct

from shoal.config.errors import ShoalError
from shoal.config.logs import quote
from shoal.config.settings import Settings
from shoal.frontend.codec.document import parse_json
from shoal.frontend.link import Link
from shoal.frontend.parameters import read_flag
from shoal.frontend.routes.exchange import Resource, answer_json, read_body
from shoal.ipc.messages import GetIndex, LoadModel, UnloadModel
from shoal.ipc.reports import Change, IndexEntry, State

MAX_UPLOADED_FILES: Final = 10_000
_FILE_PREFIX: Final = "file:"

_Body = TypeVar("_Body")


class _IndexBody(Struct):
    ready: bool = False


class _ChangeBody(Struct):
    parameters: dict[str, Any] = {}


class _RepositoryResource(Resource):
    def __init__(self, settings: Settings, link: Link) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._link = link

    async def _read(self, request: Request, form: type[_Body]) -> _Body:
        body = await read_body(request, self._limit_bytes)
        try:
            return msgspec.convert(parse_json(body.strip() or b"{}"), form)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ShoalError(f"the request is malformed: {error}") from None


class Index(_RepositoryResource):
    async def on_post(self, request: Request, response: Response) -> None:
        only_ready = (await self._read(request, _IndexBody)).ready
        index = (await self._link.ask(GetIndex())).index
        chosen = [entry for entry in index if entry.state is State.READY or not only_ready]
        answer_json(response, [_render(entry) for entry in chosen])


class Load(_RepositoryResource):
    async def on_post(self, request: Request, response: Response, model: str) -> None:
        command = _load_command(model, (await self._read(request, _ChangeBody)).parameters)
        for outcome in (await self._link.ask(command)).outcomes:
            if outcome.change is Change.FAILED:
                raise ShoalError(outcome.reason)


class Unload(_RepositoryResource):
    async def on_post(self, request: Request, response: Response, model: str) -> None:
        parameters = (await self._read(request, _ChangeBody)).parameters
        await self._link.ask(UnloadModel(model, read_flag(parameters, "unload_dependents")))


def _load_command(model: str, parameters: dict[str, Any]) -> LoadModel:
    command = LoadModel(model)
    for key, value in parameters.items():
        if key != "config" and not key.startswith(_FILE_PREFIX):
            raise ShoalError(f"a load takes 'config' and 'file:PATH', not {quote(key)}")
        if not isinstance(value, str):
            raise ShoalError(f"parameter {quote(key)} must be a string")
        try:
            key.encode()
            if key == "config":
                command.config_json = value.encode().decode("utf-8-sig")
            else:
                content = base64.b64decode("".join(value.split()), validate=True)
                command.files[key.removeprefix(_FILE_PREFIX)] = content
        except ValueError as error:
            form = "Unicode" if isinstance(error, UnicodeError) else "base64"
            raise ShoalError(f"parameter {quote(key)} is not valid {form}") from None
    if len(command.files) > MAX_UPLOADED_FILES:
        raise ShoalError(f"a load may upload {MAX_UPLOADED_FILES} files at most")
    if command.files and not command.config_json:
        raise ShoalError("a load that uploads files needs the parameter 'config' too")
    return command


def _render(entry: IndexEntry) -> dict[str, str]:
    version = "" if entry.version is None else str(entry.version)
    fields = {"name": entry.name, "version": version, "state": entry.state, "reason": entry.reason}
    return {key: str(value) for key, value in fields.items() if value}
