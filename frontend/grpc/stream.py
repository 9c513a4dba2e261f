"""One `ModelStreamInfer` call: many requests, and their responses in Triton's order.

Responses of models that are not decoupled leave in the order of their requests, whichever models
those are. A decoupled model's leave as they come, and wait for nothing else.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

import grpc
from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.buffers import NO_ROOM
from shoal.frontend.grpc.connections import UnreadResponses
from shoal.frontend.grpc.framing import InferRequest
from shoal.frontend.grpc.request import (
    CallHeaders,
    MessageDecoder,
    read_version,
    sequence_id_of,
    wants_empty_final,
)
from shoal.frontend.grpc.response import encode_notice, encode_streamed
from shoal.frontend.grpc.statuses import GrpcError, status_of
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import DecodedRequest
from shoal.frontend.inference.service import Inference
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.credit import UnsentCredit, cost_bytes
from shoal.ipc.messages.inference import Reply, StreamCredit

# At either of these limits, the stream reads no more requests until it has answered some.
MAX_REQUESTS: Final = 1024  # A request counts from when it is read to its last response.
# The size of unanswered requests and unwritten responses. Responses to requests that were already
# read can still pass it, and only the frontend's --max-buffered-bytes bounds those.
MAX_HELD_BYTES: Final = 128 << 20

# With this header, a model's error ends the whole stream.
_STRICT_HEADER: Final = (b"triton_grpc_error", b"true")


class _StreamResponse(Struct, gc=False):
    """An encoded response that is waiting to be written."""

    request: "_StreamRequest"
    data: bytes  # Empty if the request has ended, and the client is not to be told.
    last: bool = True
    credit_bytes: int = 0  # The credit that the model gets once this response is written.
    fatal: tuple[grpc.StatusCode, str] | None = None  # If set, the stream ends with this instead.


class _StreamRequest:
    """A request of the stream, from when it is read until its last response is written."""

    __slots__ = (
        "_credit", "_empty_final", "_id", "_plan", "_session", "_stream", "_version",
        "decoupled", "model", "request_id", "size_bytes", "waiting",
    )  # fmt: skip

    def __init__(self, stream: "InferStream", size_bytes: int) -> None:
        self._stream = stream
        self._id = 0  # Not 0 only while the scheduler has the request.
        self.size_bytes = size_bytes
        self.request_id = self.model = ""  # As the client sent them.
        self.decoupled = False
        self.waiting: _StreamResponse | None = None  # A response that waits for earlier ones.

    def start(
        self,
        given: InferRequest,
        inference: Inference,
        decoder: MessageDecoder,
        headers: CallHeaders,
    ) -> None:
        message, raw = given.message, given.raw
        self.request_id, self.model = message.id, message.model_name
        self._version = read_version(message.model_version)

        def decode(target: TargetVersion, session: SchedulerSession) -> DecodedRequest:
            self.decoupled = target.spec.decoupled
            request = decoder.decode(message, raw, headers, target, session)
            if request.windows:  # These take as much of the arena as if they had been sent.
                self.size_bytes += sum(window.size_bytes for window in request.windows.values())
            return request

        try:
            inference.begin(self.model, self._version, headers, decode, self._submitted)
        except Exception as error:
            inference.abort_sequence(self.model, self._version, sequence_id_of(message), error)
            raise
        if self.decoupled:
            self._credit = UnsentCredit()
            self._empty_final = wants_empty_final(message)

    def cancel(self) -> None:
        if self._id:
            self._session.cancel(self._id)
            self._id = 0

    def give_credit(self, size_bytes: int) -> None:
        """Give a decoupled model credit for a response that has been written."""
        if self._id and self.decoupled and (due_bytes := self._credit.add(size_bytes)):
            self._session.send(StreamCredit(self._id, due_bytes))

    def on_reply(self, reply: Reply) -> None:
        if reply.final:
            self._id = 0
        if reply.failure is not None:
            self._fail(reply.failure.as_error(), reply.final, cost_bytes(reply))
        elif self.decoupled and reply.final and not (reply.outputs or reply.parameters):
            data = self._notice(True) if self._empty_final else b""
            self._stream.put(_StreamResponse(self, data))
        else:
            self._encode(reply)

    def _submitted(
        self, request: int, session: SchedulerSession, plan: ReplyPlan
    ) -> "_StreamRequest":
        self._id, self._session, self._plan = request, session, plan
        return self

    def _encode(self, reply: Reply) -> None:
        credit_bytes = 0 if reply.final else cost_bytes(reply)
        try:
            data = encode_streamed(reply, self._plan, self._session.memory.read)
        except ChannelClosedError:
            self._fail(LOST.as_error(), reply.final, credit_bytes)
            raise
        except Exception as error:
            self._fail(error, reply.final, credit_bytes)
        else:
            self._stream.put(_StreamResponse(self, data, reply.final, credit_bytes))

    def _fail(self, error: Exception, last: bool, credit_bytes: int) -> None:
        status = code, text = status_of(error)
        # A client takes an empty message for a success.
        data = self._notice(last, text or code.name)
        fatal = status if self._stream.strict else None
        self._stream.put(_StreamResponse(self, data, last, credit_bytes, fatal))

    def _notice(self, final: bool, error: str = "") -> bytes:
        return encode_notice(self.request_id, self.model, self._version, final, error)


class InferStream:
    """One task reads requests and submits them, while the call's own task writes responses."""

    def __init__(
        self, inference: Inference, decoder: MessageDecoder, context: Any, unread: UnreadResponses
    ) -> None:
        self._inference = inference
        self._decoder = decoder
        self._context = context
        self._headers = CallHeaders(context)
        self.strict = _STRICT_HEADER in self._headers  # Whether a model's error ends the stream.
        self._open: set[_StreamRequest] = set()  # Read, and not yet answered in full.
        self._ordered: deque[_StreamRequest] = deque()  # Must be answered in this order.
        self._ready: deque[_StreamResponse] = deque()  # May be written now.
        self._held_bytes = 0  # What counts towards `MAX_HELD_BYTES`.
        self._writer_has_work = asyncio.Event()
        self._reader_has_room = asyncio.Event()
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(self._reader_ended)
        self._out_of_room = False  # Whether --max-buffered-bytes has ended the stream.
        self._unread = unread
        unread.on_drop = self._end_for_lack_of_room

    def __iter__(self) -> Iterator[str]:
        """Yield the model of each open request. This is how a stream appears in `RunningCalls`."""
        return (request.model for request in self._open)

    async def run(self) -> None:
        """Serve the stream until it ends. If it fails or is cancelled, so are its requests."""
        try:
            await self._write()
        finally:
            self._reader.cancel()
            self._cancel_requests()
            self._unread.close()

    def drain(self) -> None:
        """Answer the requests that have been read, and then end."""
        self._reader.cancel()

    def put(self, response: _StreamResponse) -> None:
        """Queue a response for writing, behind those of earlier requests unless it is decoupled."""
        request = response.request
        if not self._unread.has_room(len(response.data)):
            self._end_for_lack_of_room()
        if self._out_of_room:
            return
        self._unread.add(len(response.data))
        self._held_bytes += len(response.data)
        if response.last:
            self._held_bytes -= request.size_bytes
        if request.decoupled:
            self._ready.append(response)
        else:
            request.waiting = response
            ordered = self._ordered
            while ordered and (first := ordered[0].waiting) is not None:
                ordered.popleft().waiting = None
                self._ready.append(first)
        self._writer_has_work.set()

    def _end_for_lack_of_room(self) -> None:
        self._out_of_room = True
        self._reader.cancel()
        self._cancel_requests()
        self._writer_has_work.set()

    async def _read(self) -> None:
        while True:
            while len(self._open) >= MAX_REQUESTS or self._held_bytes >= MAX_HELD_BYTES:
                self._reader_has_room.clear()
                await self._reader_has_room.wait()
            if (given := await self._context.read()) is grpc.aio.EOF:
                return
            self._start(given)
            given.release()

    def _reader_ended(self, reader: asyncio.Task[None]) -> None:
        if not reader.cancelled():
            reader.exception()  # If the call ends first, asyncio need not log it.
        self._writer_has_work.set()

    def _start(self, given: InferRequest) -> None:
        request = _StreamRequest(self, given.size_bytes)
        self._open.add(request)
        refusal = None
        try:
            request.start(given, self._inference, self._decoder, self._headers)
        except Exception as error:
            refusal = encode_notice(request.request_id, error=status_of(error)[1])
        self._held_bytes += request.size_bytes
        if not request.decoupled:
            self._ordered.append(request)
        if refusal is not None:  # As in Triton, this does not end even a strict stream.
            self.put(_StreamResponse(request, refusal))

    async def _write(self) -> None:
        while not self._out_of_room:
            if self._ready:
                if (fatal := self._ready[0].fatal) is not None:
                    raise GrpcError(*fatal)
                await self._write_one(self._ready.popleft())
            elif self._open or not self._reader.done():
                self._writer_has_work.clear()
                await self._writer_has_work.wait()
            elif self._reader.cancelled():
                raise ShoalError("the frontend is stopping", Code.UNAVAILABLE)
            else:
                self._reader.result()  # Raises if a request could not be parsed.
                return
        raise GrpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the stream was ended: {NO_ROOM}")

    async def _write_one(self, response: _StreamResponse) -> None:
        if response.data:
            self._unread.begin_write(len(response.data))
            await self._context.write(response.data)  # It waits for HTTP/2's flow control.
            self._unread.end_write(len(response.data))
        self._held_bytes -= len(response.data)
        if response.last:
            self._open.discard(response.request)
        else:
            response.request.give_credit(response.credit_bytes)
        self._reader_has_room.set()

    def _cancel_requests(self) -> None:
        for request in self._open:
            request.cancel()
            request.waiting = None
        self._open.clear()
        self._ordered.clear()
        self._ready.clear()
