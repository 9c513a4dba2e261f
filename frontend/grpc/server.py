"""Matches each call to its method, and checks its access. To add methods, see `_routes`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Final

from google.protobuf import descriptor_pb2, message_factory
from msgspec import Struct

from shoal.config.server.restrictions import GRPC, ApiGroup
from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError, quote
from shoal.frontend.grpc.call_log import CallRecord
from shoal.frontend.grpc.calls import HandledMethod, HandlerCall
from shoal.frontend.grpc.health import HealthHandlers
from shoal.frontend.grpc.inference import UnaryInferCall
from shoal.frontend.grpc.management import ManagementHandlers
from shoal.frontend.grpc.reflection import ReflectionHandlers
from shoal.frontend.grpc.schemas import SERVICES
from shoal.frontend.grpc.shared_memory import SharedMemoryHandlers
from shoal.frontend.grpc.statuses import GrpcError
from shoal.frontend.grpc.stream import InferStream
from shoal.frontend.grpc.submission import InferenceService
from shoal.frontend.grpc.transport.call import GrpcCall
from shoal.frontend.grpc.transport.carrier import CallResources, Carrier
from shoal.frontend.grpc.transport.connection import BeginCall
from shoal.frontend.grpc.transport.head import CallHead
from shoal.frontend.grpc.transport.port import GrpcPort
from shoal.frontend.inference.service import Inference
from shoal.frontend.management.audit import SettingsPolicy
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.security.access import AccessRules

_GROUP_METHODS: Final = {
    ApiGroup.HEALTH: "ServerLive ServerReady ModelReady Check List Watch",
    ApiGroup.METADATA: "ServerMetadata ModelMetadata ServerReflectionInfo",
    ApiGroup.INFERENCE: "ModelInfer ModelStreamInfer",
    ApiGroup.SHARED_MEMORY: "SystemSharedMemoryStatus SystemSharedMemoryRegister "
    "SystemSharedMemoryUnregister CudaSharedMemoryStatus CudaSharedMemoryRegister "
    "CudaSharedMemoryUnregister",
    ApiGroup.MODEL_CONFIG: "ModelConfig",
    ApiGroup.MODEL_REPOSITORY: "RepositoryIndex RepositoryModelLoad RepositoryModelUnload",
    ApiGroup.STATISTICS: "ModelStatistics",
    ApiGroup.TRACE: "TraceSetting",
    ApiGroup.LOGGING: "LogSettings",
}
# Each method's API group. If any group is restricted, a method that is missing here is refused.
GROUPS: Final = {name: group for group, names in _GROUP_METHODS.items() for name in names.split()}


class _MethodRoute(Struct, frozen=True):
    make_call: BeginCall
    group: ApiGroup | None


def make_grpc_port(
    settings: Settings,
    access: AccessRules | None,
    link: SchedulerLink,
    inference: Inference,
    max_connections: int,
) -> GrpcPort:
    """Return one frontend's gRPC server. Call it on the event loop that will serve it."""
    routes = dict(_routes(settings, link, inference))

    def begin_call(carrier: Carrier, stream: int, head: CallHead) -> GrpcCall:
        route = routes.get(head.path)
        call = (GrpcCall if route is None else route.make_call)(carrier, stream, head)
        if settings.access_log:
            call.record = CallRecord(carrier.peer, head.path)
        try:
            if head.refusal is not None:
                raise GrpcError(*head.refusal)
            if route is None:
                path = quote(head.path.decode(errors="backslashreplace"))
                raise ShoalError(f"there is no method {path}", Code.UNSUPPORTED)
            if access is not None:
                access.check(route.group, head)
            call.start()
        except ShoalError as error:
            call.fail(error)
        return call

    resources = CallResources(settings, inference.offloader.uploads, link)
    return GrpcPort(resources, begin_call, max_connections)


def _routes(
    settings: Settings, link: SchedulerLink, inference: Inference
) -> Iterator[tuple[bytes, _MethodRoute]]:
    """Yield the route of each path. A method of a schema that has no handler is left out."""
    service = InferenceService(settings, inference)
    infer_calls: dict[str, BeginCall] = {
        "ModelInfer": partial(UnaryInferCall, service),
        "ModelStreamInfer": partial(InferStream, service),
    }
    # Objects whose async methods are named after gRPC's. See `calls.py` for those.
    owners = [
        ManagementHandlers(settings, link),
        SharedMemoryHandlers(link),
        HealthHandlers(link),
        ReflectionHandlers(),
    ]
    policy, offloader = SettingsPolicy(settings, GRPC), inference.offloader
    for schema in SERVICES:
        for method in schema.methods:
            make_call = infer_calls.get(method.name)
            for owner in owners:
                if handler := getattr(owner, method.name, None):
                    make_call = partial(HandlerCall, _describe(method, handler), policy, offloader)
            if make_call is not None:
                path = f"/{schema.full_name}/{method.name}".encode()
                yield path, _MethodRoute(make_call, GROUPS.get(method.name))


def _describe(method: Any, handler: Any) -> HandledMethod:
    method.CopyToProto(proto := descriptor_pb2.MethodDescriptorProto())
    request_class = message_factory.GetMessageClass(method.input_type)
    return HandledMethod(method.name, request_class, proto.client_streaming, handler)
