"""The protobuf schemas of the services that are offered, and their message classes.

Triton's comes from tritonclient. Those of health and reflection are small, and their packages need
grpcio, so they are described here. They have a pool of their own, because in the default pool they
would clash with those packages in a process that has both.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Final

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from shoal.config.pbtxt.triton_schemas import service_schema

_POOL: Final = DescriptorPool()
_SCALARS: Final = {
    "string": FieldDescriptorProto.TYPE_STRING,
    "bytes": FieldDescriptorProto.TYPE_BYTES,
    "int32": FieldDescriptorProto.TYPE_INT32,
}


def _health() -> ServiceDescriptor:
    file = _new_file("grpc.health.v1", "health.proto")
    _add_message(file, "HealthCheckRequest", [(1, "service", "string")])
    response = file.message_type.add(name="HealthCheckResponse")
    statuses = response.enum_type.add(name="ServingStatus")
    for number, name in enumerate(("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")):
        statuses.value.add(name=name, number=number)
    response.field.add(
        number=1,
        name="status",
        label=FieldDescriptorProto.LABEL_OPTIONAL,
        type=FieldDescriptorProto.TYPE_ENUM,
        type_name=f".{file.package}.{response.name}.{statuses.name}",
    )
    service = file.service.add(name="Health")
    types = _method_types(file, "HealthCheck")
    service.method.add(name="Check", **types)
    service.method.add(name="Watch", server_streaming=True, **types)
    return _register(file)


def _reflection(version: str) -> ServiceDescriptor:
    """The versions differ only in the name of their package."""
    file = _new_file(f"grpc.reflection.{version}", "reflection.proto")
    questions = [
        (3, "file_by_filename", "string"),
        (4, "file_containing_symbol", "string"),
        (5, "file_containing_extension", "ExtensionRequest"),
        (6, "all_extension_numbers_of_type", "string"),
        (7, "list_services", "string"),
    ]
    answers = [
        (4, "file_descriptor_response", "FileDescriptorResponse"),
        (5, "all_extension_numbers_response", "ExtensionNumberResponse"),
        (6, "list_services_response", "ListServiceResponse"),
        (7, "error_response", "ErrorResponse"),
    ]
    echoed = [(1, "valid_host", "string"), (2, "original_request", "ServerReflectionRequest")]
    _add_message(
        file, "ServerReflectionRequest", [(1, "host", "string")], "message_request", questions
    )
    _add_message(file, "ServerReflectionResponse", echoed, "message_response", answers)
    for name, *fields in (
        ("ExtensionRequest", (1, "containing_type", "string"), (2, "extension_number", "int32")),
        ("FileDescriptorResponse", (1, "file_descriptor_proto", "repeated bytes")),
        (
            "ExtensionNumberResponse",
            (1, "base_type_name", "string"),
            (2, "extension_number", "repeated int32"),
        ),
        ("ListServiceResponse", (1, "service", "repeated ServiceResponse")),
        ("ServiceResponse", (1, "name", "string")),
        ("ErrorResponse", (1, "error_code", "int32"), (2, "error_message", "string")),
    ):
        _add_message(file, name, fields)
    file.service.add(name="ServerReflection").method.add(
        name="ServerReflectionInfo",
        client_streaming=True,
        server_streaming=True,
        **_method_types(file, "ServerReflection"),
    )
    return _register(file)


def _new_file(package: str, name: str) -> FileDescriptorProto:
    path = f"{package.replace('.', '/')}/{name}"
    return FileDescriptorProto(name=path, package=package, syntax="proto3")


def _add_message(
    file: FileDescriptorProto,
    name: str,
    fields: Sequence[tuple[int, str, str]],
    oneof: str | None = None,
    choices: Sequence[tuple[int, str, str]] = (),
) -> None:
    """Each field is a number, a name and a type. The `choices` are the fields of the `oneof`."""
    message = file.message_type.add(name=name)
    if oneof:
        message.oneof_decl.add(name=oneof)
    for row in (*fields, *choices):
        number, field_name, declared = row
        repeated, _, kind = declared.rpartition(" ")
        field = message.field.add(number=number, name=field_name)
        field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        field.type = _SCALARS.get(kind, field.TYPE_MESSAGE)
        if kind not in _SCALARS:
            field.type_name = f".{file.package}.{kind}"
        if row in choices:
            field.oneof_index = 0


def _method_types(file: FileDescriptorProto, stem: str) -> dict[str, Any]:
    prefix = f".{file.package}.{stem}"
    return {"input_type": f"{prefix}Request", "output_type": f"{prefix}Response"}


def _register(file: FileDescriptorProto) -> ServiceDescriptor:
    """Add a file to the pool, and return its one service."""
    _POOL.Add(file)
    return _POOL.FindServiceByName(f"{file.package}.{file.service[0].name}")


_TRITON: Final = service_schema()

SERVICES: Final[list[ServiceDescriptor]] = [
    _TRITON.services_by_name["GRPCInferenceService"],
    _health(),
    _reflection("v1"),
    _reflection("v1alpha"),
]

# Triton's message classes by name, and `DESCRIPTOR`, as in `tritonclient.grpc.service_pb2`.
pb: Final = SimpleNamespace(
    DESCRIPTOR=_TRITON,
    **{name: GetMessageClass(one) for name, one in _TRITON.message_types_by_name.items()},
)

HealthCheckResponse: Final[Any] = GetMessageClass(
    _POOL.FindMessageTypeByName("grpc.health.v1.HealthCheckResponse")
)
