"""Triton's extensions for system and CUDA shared memory."""

from typing import Any

from falcon.asgi import App, Request, Response
from msgspec import Struct

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.http.routes.exchange import (
    Resource,
    answer_json,
    client_of,
    read_body,
    read_document,
)
from shoal.frontend.management import shared_memory
from shoal.frontend.management.changes import Action, Audited
from shoal.frontend.scheduler_client.link import Link


class _RegisterBody(Struct):
    key: str
    byte_size: int
    offset: int = 0


def add_shared_memory_routes(app: App[Any, Any], settings: Settings, link: Link) -> None:
    for region in ("", "/region/{region}"):
        app.add_route(f"/v2/systemsharedmemory{region}/status", Status(link))
        app.add_route(f"/v2/systemsharedmemory{region}/register", Register(settings, link))
        app.add_route(f"/v2/systemsharedmemory{region}/unregister", Unregister(link))
        app.add_route(f"/v2/cudasharedmemory{region}/status", CudaStatus())
        app.add_route(f"/v2/cudasharedmemory{region}/register", CudaRegister())
        app.add_route(f"/v2/cudasharedmemory{region}/unregister", CudaUnregister())


class Status(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_get(self, request: Request, response: Response, region: str | None = None) -> None:
        document = [
            {"name": one.name, "key": one.key, "offset": one.offset, "byte_size": one.size_bytes}
            for one in shared_memory.status(self._link, _name(region))
        ]
        answer_json(response, document)


class Register(Resource):
    def __init__(self, settings: Settings, link: Link) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._link = link

    async def on_post(self, request: Request, response: Response, region: str = "") -> None:
        with Audited(Action.REGISTER, client_of(request), region=region) as call:
            body = read_document(await read_body(request, self._limit_bytes), _RegisterBody)
            call.fields["key"] = body.key
            await shared_memory.register(self._link, region, body.key, body.offset, body.byte_size)


class Unregister(Resource):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_post(
        self, request: Request, response: Response, region: str | None = None
    ) -> None:
        with Audited(Action.UNREGISTER, client_of(request), region=region or ""):
            await shared_memory.unregister(self._link, _name(region))


class CudaStatus(Resource):
    async def on_get(self, request: Request, response: Response, region: str = "") -> None:
        shared_memory.check_cuda_status(region)
        answer_json(response, [])


class CudaRegister(Resource):
    async def on_post(self, request: Request, response: Response, region: str = "") -> None:
        with Audited(Action.REGISTER, client_of(request), region=region):
            shared_memory.refuse_cuda(region)


class CudaUnregister(Resource):
    async def on_post(self, request: Request, response: Response, region: str = "") -> None:
        with Audited(Action.UNREGISTER, client_of(request), region=region):
            pass  # There is never one to unregister.


def _name(region: str | None) -> str:
    """A path with an empty name in it must not be taken for the one that means every region."""
    if region == "":
        raise ShoalError("the path has an empty name for the shared memory region")
    return region or ""
