"""A call of any method other than inference: its parsing, its handler's task, and the audit log.

A handler is `async def Name(self, request)`. It returns a message, and raises `ShoalError` to fail
the call. If requests stream, it is called for each in turn. If only responses stream, it yields
them, and is also given a function that says whether the frontend is stopping.
"""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import Any, Final

from google.protobuf.message import DecodeError
from msgspec import Struct

from shoal.frontend.grpc.framing import malformed_error
from shoal.frontend.grpc.jobs import CompactLoad, inflate_on_loop, run_on_message
from shoal.frontend.grpc.statuses import stopping_error
from shoal.frontend.grpc.transport.call import GrpcCall, framed
from shoal.frontend.grpc.transport.carrier import Carrier, SizeLimit
from shoal.frontend.grpc.transport.head import CallHead
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from shoal.frontend.inference.offloader import Offloader
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.management.audit import Action, AuditedCall, CallOrigin, SettingsPolicy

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
# Only a load, which may carry a model's files, has any use for a large request.
_USUAL_LIMIT: Final = SizeLimit(MAX_INLINE_TEXT_BYTES, "the limit for this method")


class HandledMethod(Struct, frozen=True):
    name: str
    request_class: Any
    requests_stream: bool
    handler: Callable[..., Any]


class HandlerCall(GrpcCall):
    """Runs the method's handler on each request, one at a time."""

    def __init__(
        self,
        method: HandledMethod,
        policy: SettingsPolicy,
        offloader: Offloader,
        carrier: Carrier,
        stream: int,
        head: CallHead,
    ) -> None:
        super().__init__(carrier, stream, head)
        self.requests_stream = method.requests_stream
        self._method = method
        self._policy = policy
        self._offloader = offloader
        self._task: asyncio.Task[None] | None = None
        self._stopping = False
        self._audit: AuditedCall | None = None  # Set until the handler's outcome is its to log.
        limit = _USUAL_LIMIT
        if (action := _ACTIONS.get(method.name)) is not None:
            self._audit = AuditedCall(action, CallOrigin.at(carrier.peer, head))
        if action is Action.LOAD:
            limit_bytes = carrier.resources.settings.http_max_input_size
            limit = SizeLimit(limit_bytes, "--http-max-input-size")
        self.size_limit = min(limit, self.size_limit)

    def on_message(self, message: bytes | Upload, compressed: bool) -> None:
        self.wants_message = False
        body = self._offloader.uploads.keep(message)
        self._task = asyncio.create_task(self._serve(body, compressed))
        # A task that is cancelled before it starts runs no `finally`.
        self._task.add_done_callback(lambda _: body.close())

    def on_requests_ended(self) -> None:
        if self.requests_stream:
            self.finish()
        else:
            super().on_requests_ended()

    def on_written(self, count: int) -> None:
        if self.requests_stream:
            self.resume_reading()

    def on_stop(self) -> None:
        self._stopping = True
        if self.requests_stream:
            self.fail(stopping_error())

    def on_end(self, error: Exception | None) -> None:
        if self._audit is not None and error is not None:
            self._audit.log_end(error)
        task, self._task = self._task, None
        if task is not None and task is not asyncio.current_task():
            task.cancel()

    def awaited(self) -> Iterable[str]:
        is_stream = self.requests_stream or inspect.isasyncgenfunction(self._method.handler)
        return () if is_stream else (self._method.name,)

    async def _serve(self, body: Upload, compressed: bool) -> None:
        handler = self._method.handler
        try:
            request = await self._parse(body, compressed)
            body.take().close()  # This frees its memory. A load may wait for minutes.
            self._note_names(request)
            if inspect.isasyncgenfunction(handler):
                async with aclosing(handler(request, lambda: self._stopping)) as responses:
                    async for response in responses:
                        self.send(framed(response.SerializeToString()))
                self.finish()
            else:
                response = framed((await self._handle(request)).SerializeToString())
                (self.send if self.requests_stream else self.respond)(response)
        except Exception as error:
            self.fail(error)

    async def _parse(self, body: Upload, compressed: bool) -> Any:
        data = inflate_on_loop(body.view, self.size_limit) if compressed else body.view
        if data is not None and len(data) <= MAX_INLINE_TEXT_BYTES:
            return self._parse_now(data)
        # Only a load may be so large.
        helpers, pacer = self._offloader.helpers, self._offloader.pacer
        job = CompactLoad(self.size_limit.size_bytes if compressed else 0)
        output = await run_on_message(helpers, job, body.lend(), self.size_limit)
        await pacer.wait()
        request = self._parse_now(output.data)
        await pacer.wait()  # That copied the files, and the handler will copy them again.
        return request

    def _parse_now(self, data: bytes | memoryview) -> Any:
        try:
            return self._method.request_class.FromString(bytes(data))
        except DecodeError:
            raise malformed_error(self._method.request_class) from None

    async def _handle(self, request: Any) -> Any:
        audit, self._audit = self._audit, None
        if audit is None:
            return await self._method.handler(request)
        fields = {name: getattr(request, field, "") for field, name in _AUDITED_FIELDS.items()}
        audit.add_fields(**fields)
        with audit:
            if hasattr(request, "settings"):
                self._policy.admit(audit, _settings_in(request))
            return await self._method.handler(request)

    def _note_names(self, request: Any) -> None:
        if self.record is None:
            return
        if hasattr(request, "model_name"):
            self.record.note_names(request.model_name, "")
        elif hasattr(request, "version"):  # In a request without `version`, `name` is a region's.
            self.record.note_names(request.name, request.version)


def _settings_in(request: Any) -> dict[str, object]:
    """Return a request's settings as plain values. None stands for one that is being cleared."""
    return {
        key: next((value for _, value in one.ListFields()), None)
        for key, one in request.settings.items()
    }
