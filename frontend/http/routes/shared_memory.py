"""Triton's extensions for system and CUDA shared memory."""

from typing import Any

from falcon.asgi import App, Request, Response
from msgspec import Struct

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.http.routes.common import (
    BaseResource,
    answer_json,
    origin_of,
    read_body,
)
from shoal.frontend.inference.codec.document import read_document
from shoal.frontend.management import shared_memory
from shoal.frontend.management.audit import Action, AuditedCall
from shoal.frontend.scheduler_client.link import SchedulerLink


class _RegisterBody(Struct):
    key: str
    byte_size: int
    offset: int = 0


def add_shared_memory_routes(app: App[Any, Any], settings: Settings, link: SchedulerLink) -> None:
    for region in ("", "/region/{region}"):
        app.add_route(f"/v2/systemsharedmemory{region}/status", _RegionStatusResource(link))
        app.add_route(f"/v2/systemsharedmemory{region}/register", _RegisterResource(settings, link))
        app.add_route(f"/v2/systemsharedmemory{region}/unregister", _UnregisterResource(link))
        app.add_route(f"/v2/cudasharedmemory{region}/status", _CudaStatusResource())
        app.add_route(f"/v2/cudasharedmemory{region}/register", _CudaRegisterResource())
        app.add_route(f"/v2/cudasharedmemory{region}/unregister", _CudaUnregisterResource())


class _RegionStatusResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def on_get(self, request: Request, response: Response, region: str | None = None) -> None:
        document = [
            {"name": one.name, "key": one.key, "offset": one.offset, "byte_size": one.size_bytes}
            for one in shared_memory.status(self._link, _name(region))
        ]
        answer_json(response, document)


class _RegisterResource(BaseResource):
    def __init__(self, settings: Settings, link: SchedulerLink) -> None:
        self._limit_bytes = settings.http_max_input_size
        self._link = link

    async def on_post(self, request: Request, response: Response, region: str = "") -> None:
        with AuditedCall(Action.REGISTER, origin_of(request), region=region) as call:
            body = read_document(await read_body(request, self._limit_bytes), _RegisterBody)
            call.add_fields(key=body.key)
            await shared_memory.register(self._link, region, body.key, body.offset, body.byte_size)


class _UnregisterResource(BaseResource):
    def __init__(self, link: SchedulerLink) -> None:
        self._link = link

    async def on_post(
        self, request: Request, response: Response, region: str | None = None
    ) -> None:
        with AuditedCall(Action.UNREGISTER, origin_of(request), region=region or ""):
            await shared_memory.unregister(self._link, _name(region))


class _CudaStatusResource(BaseResource):
    async def on_get(self, request: Request, response: Response, region: str = "") -> None:
        shared_memory.check_cuda_status(region)
        answer_json(response, [])


class _CudaRegisterResource(BaseResource):
    async def on_post(self, request: Request, response: Response, region: str = "") -> None:
        with AuditedCall(Action.REGISTER, origin_of(request), region=region):
            shared_memory.refuse_cuda(region)


class _CudaUnregisterResource(BaseResource):
    async def on_post(self, request: Request, response: Response, region: str = "") -> None:
        with AuditedCall(Action.UNREGISTER, origin_of(request), region=region):
            pass  # No CUDA region can be registered, so there is nothing to remove.


def _name(region: str | None) -> str:
    """Return the region's name from the path, or "" if the route is the one for all regions.

    A path with an empty name in it is refused, so that it cannot mean all regions by accident.
    """
    if region == "":
        raise ShoalError("the path has an empty name for the shared memory region")
    return region or ""
