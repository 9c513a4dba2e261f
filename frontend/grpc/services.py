"""Which object answers each call. To add calls, add their class to `_handlers`."""

from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from shoal.config.server.settings import Settings
from shoal.frontend.grpc.calls import Calls, Method
from shoal.frontend.grpc.connections import Hold, Running
from shoal.frontend.grpc.health import Health
from shoal.frontend.grpc.inference import InferenceCalls
from shoal.frontend.grpc.management import Management
from shoal.frontend.grpc.shared_memory import SharedMemory
from shoal.frontend.inference.service import Inference
from shoal.frontend.scheduler_client.link import Link


def _handlers(
    settings: Settings, link: Link, inference: Inference, hold: Hold, running: Running
) -> list[object]:
    """Each has async methods that are named after calls; `calls.py` says what they are given.

    One may also have `def stopping(self)`, which is called when the frontend begins to stop, to
    end the streams that would otherwise stay open.
    """
    return [
        InferenceCalls(settings, inference, hold, running),
        Management(settings, link),
        SharedMemory(link),
        Health(link),
    ]


def _schemas() -> list[Any]:
    """The services' descriptors."""
    return [
        service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"],
        health_pb2.DESCRIPTOR.services_by_name["Health"],
    ]


class Services:
    def __init__(
        self, settings: Settings, link: Link, inference: Inference, hold: Hold, running: Running
    ) -> None:
        self._handlers = _handlers(settings, link, inference, hold, running)

    def register(self, servers: list[grpc.aio.Server], calls: Calls) -> None:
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


def _methods(schema: Any) -> Iterator[Method]:
    for method in schema.methods:
        method.CopyToProto(proto := descriptor_pb2.MethodDescriptorProto())
        request = message_factory.GetMessageClass(method.input_type)
        yield Method(
            schema.full_name, method.name, request, proto.client_streaming, proto.server_streaming
        )
