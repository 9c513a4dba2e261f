"""Server reflection, which gives the schemas to clients that have no .proto files, such as grpcurl.

It describes only the offered services and the files that they import. Protobuf's default pool may
hold more, such as OpenTelemetry's schemas, so names are looked up in an index and not in a pool.
"""

from collections.abc import Iterator
from typing import Any, Final

from google.protobuf.message_factory import GetMessageClass

from shoal.frontend.grpc.schemas import SERVICES
from shoal.frontend.grpc.statuses import Status

_MAX_QUOTED_CHARS: Final = 200


class ReflectionHandlers:
    """The handler of `ServerReflectionInfo`, for both versions of the service."""

    def __init__(self) -> None:
        self._files = {
            file.name: file for service in SERVICES for file in _with_imports(service.file)
        }
        self._files_by_symbol = {
            symbol: file for file in self._files.values() for symbol in _symbols(file)
        }
        self._messages = {
            message.full_name
            for file in self._files.values()
            for message in _messages(file.message_types_by_name.values())
        }

    async def ServerReflectionInfo(self, request: Any) -> Any:
        """Answer one request of a stream, in its version. An error is an answer too."""
        schema = request.DESCRIPTOR.file.message_types_by_name["ServerReflectionResponse"]
        response_class: Any = GetMessageClass(schema)
        return response_class(
            valid_host=request.host, original_request=request, **self._answer(request)
        )

    def _answer(self, request: Any) -> dict[str, Any]:
        """Return the response's field that answers the request, as a keyword argument."""
        match request.WhichOneof("message_request"):
            case "list_services":
                names = [{"name": service.full_name} for service in SERVICES]
                return {"list_services_response": {"service": names}}
            case "file_by_filename":
                name = request.file_by_filename
                file = self._files.get(name)
                return _file_answer(file) if file else _not_found("file", name)
            case "file_containing_symbol":
                name = request.file_containing_symbol
                file = self._files_by_symbol.get(name)
                return _file_answer(file) if file else _not_found("symbol", name)
            # All the schemas are proto3, whose messages cannot be extended.
            case "file_containing_extension":
                wanted = request.file_containing_extension
                return _not_found(f"extension {wanted.extension_number} of", wanted.containing_type)
            case "all_extension_numbers_of_type":
                name = request.all_extension_numbers_of_type
                if name not in self._messages:
                    return _not_found("message type", name)
                return {"all_extension_numbers_response": {"base_type_name": name}}
        return _error(Status.INVALID_ARGUMENT, "the request sets no field of message_request")


def _file_answer(file: Any) -> dict[str, Any]:
    files = [one.serialized_pb for one in _with_imports(file)]
    return {"file_descriptor_response": {"file_descriptor_proto": files}}


def _not_found(kind: str, name: str) -> dict[str, Any]:
    return _error(Status.NOT_FOUND, f"there is no {kind} {name[:_MAX_QUOTED_CHARS]!r}")


def _error(code: int, message: str) -> dict[str, Any]:
    return {"error_response": {"error_code": code, "error_message": message}}


def _with_imports(file: Any) -> Iterator[Any]:
    """Yield the file, and then all that it imports. Clients expect the file itself first."""
    yield file
    for imported in file.dependencies:
        yield from _with_imports(imported)


def _messages(outermost: Any) -> Iterator[Any]:
    """Yield these message types, and those that are nested in them at any depth."""
    for message in outermost:
        yield message
        yield from _messages(message.nested_types)


def _symbols(file: Any) -> Iterator[str]:
    """Yield the full name of everything that the file declares."""
    enums = list(file.enum_types_by_name.values())
    for service in file.services_by_name.values():
        yield from (one.full_name for one in (service, *service.methods))
    for message in _messages(file.message_types_by_name.values()):
        yield from (one.full_name for one in (message, *message.fields, *message.oneofs))
        enums += message.enum_types
    for enum in enums:
        yield enum.full_name
        scope = enum.full_name.rpartition(".")[0]  # A value is a sibling of its enum.
        yield from (f"{scope}.{value.name}" for value in enum.values)
