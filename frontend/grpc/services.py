"""Matches each gRPC method to its handler. To add methods, add their class to `_handlers`."""

from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from shoal.config.server.settings import Settings
from shoal.frontend.grpc.calls import CallWrapper, GrpcMethod
from shoal.frontend.grpc.connections import MakeUnreadResponses, RunningCalls
from shoal.frontend.grpc.health import HealthHandlers
from shoal.frontend.grpc.inference import InferenceHandlers
from shoal.frontend.grpc.management import ManagementHandlers
from shoal.frontend.grpc.shared_memory import SharedMemoryHandlers
from shoal.frontend.inference.service import Inference
from shoal.frontend.scheduler_client.link import SchedulerLink


def _handlers(
    settings: Settings,
    link: SchedulerLink,
    inference: Inference,
    make_unread: MakeUnreadResponses,
    running: RunningCalls,
) -> list[object]:
    """Return objects whose async methods are named after gRPC methods. See `calls.py` for those.

    Such an object may also have `def stopping(self)`, which is called when the frontend begins to
    stop, to end the streams that would otherwise stay open.
    """
    return [
        InferenceHandlers(settings, inference, make_unread, running),
        ManagementHandlers(settings, link),
        SharedMemoryHandlers(link),
        HealthHandlers(link),
    ]


def _schemas() -> list[Any]:
    """Return the protobuf descriptors of the services that are offered."""
    return [
        service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"],
        health_pb2.DESCRIPTOR.services_by_name["Health"],
    ]


class GrpcServices:
    """The handlers of all services. A method of a schema that has no handler is UNIMPLEMENTED."""

    def __init__(
        self,
        settings: Settings,
        link: SchedulerLink,
        inference: Inference,
        make_unread: MakeUnreadResponses,
        running: RunningCalls,
    ) -> None:
        self._handlers = _handlers(settings, link, inference, make_unread, running)

    def register(self, servers: list[grpc.aio.Server], calls: CallWrapper) -> None:
        for schema in _schemas():
            table = {
                method.name: calls.wrap(method, getattr(handler, method.name))
                for method in _methods(schema)
                for handler in self._handlers
                if hasattr(handler, method.name)
            }
            service = grpc.method_handlers_generic_handler(schema.full_name, table)
            for server in servers:
                server.add_generic_rpc_handlers([service])

    def stopping(self) -> None:
        for handler in self._handlers:
            if stopping := getattr(handler, "stopping", None):
                stopping()


def _methods(schema: Any) -> Iterator[GrpcMethod]:
    for method in schema.methods:
        method.CopyToProto(proto := descriptor_pb2.MethodDescriptorProto())
        request = message_factory.GetMessageClass(method.input_type)
        yield GrpcMethod(
            schema.full_name, method.name, request, proto.client_streaming, proto.server_streaming
        )
