"""What every call passes through: the access check, the wire format, errors and the access log.

A handler is `async def Name(self, request, context)`. It returns a message or its bytes, and
raises `ShoalError` to fail the call. If requests stream, `request` is an async iterator of them.
If responses stream, it gives each to `context.write`, or yields it. The inference handlers get each
request as an `InferRequest`, so that large tensors are not copied.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Final

import grpc
from google.protobuf.message import DecodeError, Message

from shoal.config.server.restrictions import GRPC, ApiGroup
from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.frontend.grpc.call_log import count_request, count_response, logged
from shoal.frontend.grpc.connections import RunningCalls, address_of
from shoal.frontend.grpc.framing import parse_request
from shoal.frontend.grpc.read_timeout import ReadTimeout
from shoal.frontend.grpc.statuses import status_of
from shoal.frontend.management.audit import Action, AuditedCall, CallOrigin, SettingsPolicy
from shoal.frontend.security.access import AccessRules

Context = Any  # grpc.aio.ServicerContext, which has no annotations.
Handler = Callable[[Any, Context], Any]
Serve = Callable[[Any, Context], Awaitable[bytes | None]]

_GROUP_METHODS: Final = {
    ApiGroup.HEALTH: "ServerLive ServerReady ModelReady Check List Watch",
    ApiGroup.METADATA: "ServerMetadata ModelMetadata",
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
# The methods that change the server, and so go in the audit log.
_ACTIONS: Final = {
    "RepositoryModelLoad": Action.LOAD,
    "RepositoryModelUnload": Action.UNLOAD,
    "LogSettings": Action.LOG_SETTINGS,
    "TraceSetting": Action.TRACE_SETTINGS,
    "SystemSharedMemoryRegister": Action.REGISTER,
    "SystemSharedMemoryUnregister": Action.UNREGISTER,
    "CudaSharedMemoryRegister": Action.REGISTER,
    "CudaSharedMemoryUnregister": Action.UNREGISTER,
}
# The fields of a request that the audit log records, and its names for them.
_AUDITED_FIELDS: Final = {"model_name": "model", "name": "region", "key": "key"}


@dataclass(frozen=True)
class GrpcMethod:
    """One method of a service, as its schema declares it."""

    service: str
    name: str
    request: type[Message]
    requests_stream: bool
    responses_stream: bool


def headers_of(context: Context) -> Iterator[tuple[bytes, bytes]]:
    """Yield a call's metadata as pairs of bytes, like HTTP's headers."""
    for name, value in context.invocation_metadata() or ():
        if isinstance(value, str):
            value = value.encode(errors="replace")
        yield name.encode(), value


class CallWrapper:
    """Turns handlers into what grpcio calls, and keeps track of the calls in progress."""

    def __init__(
        self, settings: Settings, access: AccessRules | None, running: RunningCalls
    ) -> None:
        """`running` is kept up to date with the calls that have begun and not ended."""
        self._running = running
        self._policy = SettingsPolicy(settings, GRPC)
        self._settings = settings
        self._access = access
        self._read_timeout = ReadTimeout(settings.http_read_timeout_secs)
        self.begun = 0  # How many calls there have been.
        self._may_end: asyncio.Event | None = None

    def delay_endings(self, until: asyncio.Event) -> None:
        """From now on, no call sends its result or its error until the event is set."""
        self._may_end = until

    def wrap(self, method: GrpcMethod, handler: Handler) -> grpc.RpcMethodHandler:
        """Return what grpcio calls for this method.

        It is always told that requests stream, so that it reads none before access is checked.
        """
        parse, serialize = _parser(method), _serialize
        if self._settings.access_log:
            parse, serialize = count_request(parse), count_response(serialize)
        if inspect.isasyncgenfunction(handler):
            handler = _writing(handler)
        serve = self._with_checks(method, handler)
        if self._settings.access_log:
            serve = logged(f"/{method.service}/{method.name}", serve)
        if method.responses_stream:
            return grpc.stream_stream_rpc_method_handler(serve, parse, serialize)
        return grpc.stream_unary_rpc_method_handler(serve, parse, serialize)

    def _with_checks(self, method: GrpcMethod, handler: Handler) -> Serve:
        access, group = self._access, GROUPS.get(method.name)
        single, read = not method.requests_stream, self._read_timeout.read_single_request
        action, running = _ACTIONS.get(method.name), self._running
        waits_for = () if method.responses_stream else (method.name,)

        async def serve(requests: Any, context: Context) -> Any:
            self.begun += 1
            running[context] = waits_for
            try:
                if action is not None:
                    response = await self._serve_audited(action, group, handler, context)
                else:
                    if access is not None:
                        access.check(group, headers_of(context))
                    response = await handler(await read(context) if single else requests, context)
                if self._may_end is not None:
                    await self._may_end.wait()
                return response
            except (grpc.aio.AbortError, grpc.aio.InternalError):  # The call has ended already.
                raise
            except Exception as error:
                status, message = status_of(error)
            finally:
                del running[context]
            if self._may_end is not None:
                await self._may_end.wait()
            try:
                return await context.abort(status, message)
            except grpc.aio.InternalError:  # The call ended meanwhile, which is not worth logging.
                raise asyncio.CancelledError from None

        return serve

    async def _serve_audited(
        self, action: Action, group: ApiGroup | None, handler: Handler, context: Context
    ) -> Any:
        """Serve a call that may change the server, and write it to the audit log."""
        call = AuditedCall(action, CallOrigin.at(address_of(context), headers_of(context)))
        try:
            if self._access is not None:
                self._access.check(group, headers_of(context))
            request = await self._read_timeout.read_single_request(context)
        except Exception as error:
            call.log_end(error)
            raise
        fields = {name: getattr(request, field, "") for field, name in _AUDITED_FIELDS.items()}
        call.add_fields(**fields)
        with call:
            if hasattr(request, "settings"):
                self._policy.admit(call, _settings_in(request))
            return await handler(request, context)


def _settings_in(request: Any) -> dict[str, object]:
    """Return a request's settings as plain values. None stands for one that is being cleared."""
    return {
        key: next((value for _, value in one.ListFields()), None)
        for key, one in request.settings.items()
    }


def _parser(method: GrpcMethod) -> Callable[[bytes], Any]:
    inferring = GROUPS.get(method.name) is ApiGroup.INFERENCE
    from_bytes = parse_request if inferring else method.request.FromString

    def parse(data: bytes) -> Any:
        try:
            return from_bytes(data)
        except DecodeError:
            message = f"the request is not a valid {method.request.__name__}"
            raise ShoalError(message, Code.INTERNAL) from None  # gRPC's own status for this.

    return parse


def _serialize(response: Any, /) -> bytes:
    return response if type(response) is bytes else response.SerializeToString()


def _writing(handler: Callable[[Any, Context], AsyncGenerator[Any, None]]) -> Handler:
    """Turn a handler that yields its responses into one that writes them to the context."""

    async def write(request: Any, context: Context) -> None:
        async with aclosing(handler(request, context)) as responses:
            async for response in responses:
                await context.write(response)

    return write
