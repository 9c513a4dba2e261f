"""Writes each gRPC call to the access log. Nothing here runs without --access-log."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, Final

from shoal.frontend.grpc.connections import address_of
from shoal.frontend.grpc.framing import InferRequest
from shoal.log import logs

_MAX_FIELD_CHARS: Final = 1024

_Serve = Callable[[Any, Any], Awaitable[Any]]


@dataclass
class _LoggedCall:
    """What is logged of a call. A stream has its first request's names, and all messages' sizes."""

    model: str = ""
    version: str = ""
    request_id: str = ""
    request_bytes: int = 0
    response_bytes: int = 0


_current: Final[ContextVar[_LoggedCall]] = ContextVar("call")  # Each call is a task of its own.


def logged(path: str, serve: _Serve) -> _Serve:
    """Wrap a handler so that each of its calls is logged when it ends."""

    async def serve_and_log(requests: Any, context: Any) -> Any:
        _current.set(record := _LoggedCall())
        started_ns = monotonic_ns()
        client = address_of(context)[0]
        status = "OK"
        try:
            response = await serve(requests, context)
            if response is not None:  # grpcio will serialize it only after the record is written.
                size = len(response) if type(response) is bytes else response.ByteSize()
                record.response_bytes += size
            return response
        except asyncio.CancelledError:
            status = "DEADLINE_EXCEEDED" if context.time_remaining() == 0 else "CANCELLED"
            raise
        except Exception:
            status = "CANCELLED"  # Used only if the call was not given a status.
            raise
        finally:
            fields: dict[str, str | float] = {
                "model": record.model[:_MAX_FIELD_CHARS],
                "version": record.version[:_MAX_FIELD_CHARS],
                "request_id": record.request_id[:_MAX_FIELD_CHARS],
                "client": client,
                "method": "gRPC",
                "path": path,
                "grpc_status": getattr(context.code(), "name", status),
                "request_bytes": record.request_bytes,
                "response_bytes": record.response_bytes,
                "duration_ms": round((monotonic_ns() - started_ns) / 1e6, 3),
            }
            logs.write(logging.INFO, "access", {k: v for k, v in fields.items() if v != ""})

    return serve_and_log


def count_request(parse: Callable[[bytes], Any]) -> Callable[[bytes], Any]:
    """Wrap a parser so that it adds each request to the current call's record."""

    def counted(data: bytes) -> Any:
        record = _current.get()
        first = not record.request_bytes
        record.request_bytes += len(data)
        request = parse(data)
        if first:
            _note_names(record, request.message if type(request) is InferRequest else request)
        return request

    return counted


def _note_names(record: _LoggedCall, request: Any) -> None:
    if hasattr(request, "model_name"):
        record.model, record.version = request.model_name, getattr(request, "model_version", "")
        record.request_id = getattr(request, "id", "")
    elif hasattr(request, "version"):  # In a request without `version`, `name` is a region's.
        record.model, record.version = request.name, request.version


def count_response(serialize: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """Wrap a serializer so that it adds each response's size to the current call's record."""

    def counted(response: Any) -> bytes:
        data = serialize(response)
        _current.get().response_bytes += len(data)
        return data

    return counted
