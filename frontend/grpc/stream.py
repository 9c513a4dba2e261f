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
    Decoder,
    Metadata,
    read_version,
    sequence_id_of,
    wants_empty_final,
)
from shoal.frontend.grpc.response import encode_notice, encode_streamed
from shoal.frontend.grpc.statuses import GrpcError, status_of
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import DecodedRequest
from shoal.frontend.inference.service import Inference
from shoal.frontend.scheduler_client.catalog import Target
from shoal.frontend.scheduler_client.session import LOST, Session
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.credit import Debt, cost_bytes
from shoal.ipc.messages.inference import Reply, StreamCredit

# At either of these, nothing more is read until some has been answered. The client then waits.
MAX_REQUESTS: Final = 1024  # From when one is read until its last response is written.
MAX_HELD_BYTES: Final = 128 << 20  # Of unanswered requests and unwritten responses.
# Only a decoupled model waits for its reader, so the requests in flight can pass the limit above.
# Their responses are bounded by the frontend's budget, in `frontend/buffers.py`.

_STRICT: Final = (b"triton_grpc_error", b"true")


class _Response(Struct, gc=False):
    request: "_Request"
    data: bytes
    last: bool = True
    credit_bytes: int = 0  # What its producer gets back once it is written.
    fatal: tuple[grpc.StatusCode, str] | None = None  # If set, the stream ends with this instead.


class _Request:
    """A request of the stream, from when it is read until its last response is written."""

    __slots__ = (
        "_debt", "_empty_final", "_id", "_plan", "_session", "_stream", "_version",
        "decoupled", "model", "name", "size_bytes", "waiting",
    )  # fmt: skip

    def __init__(self, stream: "Stream", size_bytes: int) -> None:
        self._stream = stream
        self._id = 0  # Set only while the scheduler has it.
        self.size_bytes = size_bytes
        self.name = self.model = ""
        self.decoupled = False
        self.waiting: _Response | None = None  # For those before it.

    def start(
        self, given: InferRequest, inference: Inference, decoder: Decoder, headers: Metadata
    ) -> None:
        message, raw = given.message, given.raw
        self.name, self.model = message.id, message.model_name
        self._version = read_version(message.model_version)

        def decode(target: Target, session: Session) -> DecodedRequest:
            self.decoupled = target.spec.decoupled
            request = decoder.decode(message, raw, headers, target, session)
            if request.windows:  # These take as much of the arena as if they had been sent.
                self.size_bytes += sum(window.size_bytes for window in request.windows.values())
            return request

        try:
            inference.begin(self.model, self._version, headers, decode, self._submitted)
        except Exception as error:
            inference.cut_sequence(self.model, self._version, sequence_id_of(message), error)
            raise
        if self.decoupled:
            self._debt = Debt()
            self._empty_final = wants_empty_final(message)

    def cancel(self) -> None:
        if self._id:
            self._session.cancel(self._id)
            self._id = 0

    def repay(self, size_bytes: int) -> None:
        if self._id and self.decoupled and (due_bytes := self._debt.add(size_bytes)):
            self._session.send(StreamCredit(self._id, due_bytes))

    def on_reply(self, reply: Reply) -> None:
        if reply.final:
            self._id = 0
        if reply.failure is not None:
            self._fail(reply.failure.as_error(), reply.final, cost_bytes(reply))
        elif self.decoupled and reply.final and not (reply.outputs or reply.parameters):
            self._stream.put(_Response(self, self._notice(True) if self._empty_final else b""))
        else:
            self._encode(reply)

    def _submitted(self, request: int, session: Session, plan: ReplyPlan) -> "_Request":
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
            self._stream.put(_Response(self, data, reply.final, credit_bytes))

    def _fail(self, error: Exception, last: bool, credit_bytes: int) -> None:
        status = code, text = status_of(error)
        # A client takes an empty message for a success.
        data = self._notice(last, text or code.name)
        fatal = status if self._stream.strict else None
        self._stream.put(_Response(self, data, last, credit_bytes, fatal))

    def _notice(self, final: bool, error: str = "") -> bytes:
        return encode_notice(self.name, self.model, self._version, final, error)


class Stream:
    def __init__(
        self, inference: Inference, decoder: Decoder, context: Any, holding: UnreadResponses
    ) -> None:
        self._inference = inference
        self._decoder = decoder
        self._context = context
        self._headers = Metadata(context)
        self.strict = _STRICT in self._headers  # Whether a model's error ends the stream.
        self._open: set[_Request] = set()
        self._ordered: deque[_Request] = deque()
        self._ready: deque[_Response] = deque()
        self._held_bytes = 0
        self._writable = asyncio.Event()
        self._room = asyncio.Event()
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(self._read_all)
        self._overrun = False
        self._holding = holding
        holding.on_drop = self._end_for_lack_of_room

    def __iter__(self) -> Iterator[str]:
        """The model of each request that has not been answered in full."""
        return (request.model for request in self._open)

    async def run(self) -> None:
        """However it ends, by an error or by being cancelled, its requests are cancelled too."""
        try:
            await self._write()
        finally:
            self._reader.cancel()
            self._cancel_requests()
            self._holding.close()

    def drain(self) -> None:
        """Answer the requests that have been read, and then end."""
        self._reader.cancel()

    def put(self, response: _Response) -> None:
        request = response.request
        if not self._holding.has_room(len(response.data)):
            self._end_for_lack_of_room()
        if self._overrun:
            return
        self._holding.add(len(response.data))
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
        self._writable.set()

    def _end_for_lack_of_room(self) -> None:
        self._overrun = True
        self._reader.cancel()
        self._cancel_requests()
        self._writable.set()

    async def _read(self) -> None:
        while True:
            while len(self._open) >= MAX_REQUESTS or self._held_bytes >= MAX_HELD_BYTES:
                self._room.clear()
                await self._room.wait()
            if (given := await self._context.read()) is grpc.aio.EOF:
                return
            self._start(given)
            given.release()

    def _read_all(self, reader: asyncio.Task[None]) -> None:
        if not reader.cancelled():
            reader.exception()  # If the call ends first, asyncio need not log it.
        self._writable.set()

    def _start(self, given: InferRequest) -> None:
        request = _Request(self, given.size_bytes)
        self._open.add(request)
        refusal = None
        try:
            request.start(given, self._inference, self._decoder, self._headers)
        except Exception as error:
            refusal = encode_notice(request.name, error=status_of(error)[1])
        self._held_bytes += request.size_bytes
        if not request.decoupled:
            self._ordered.append(request)
        if refusal is not None:  # As in Triton, this does not end even a strict stream.
            self.put(_Response(request, refusal))

    async def _write(self) -> None:
        while not self._overrun:
            if self._ready:
                if (fatal := self._ready[0].fatal) is not None:
                    raise GrpcError(*fatal)
                await self._write_one(self._ready.popleft())
            elif self._open or not self._reader.done():
                self._writable.clear()
                await self._writable.wait()
            elif self._reader.cancelled():
                raise ShoalError("the frontend is stopping", Code.UNAVAILABLE)
            else:
                self._reader.result()  # Raises what it could not read.
                return
        raise GrpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the stream was ended: {NO_ROOM}")

    async def _write_one(self, response: _Response) -> None:
        if response.data:
            self._holding.begin_write(len(response.data))
            await self._context.write(response.data)  # It waits for HTTP/2's flow control.
            self._holding.end_write(len(response.data))
        self._held_bytes -= len(response.data)
        if response.last:
            self._open.discard(response.request)
        else:
            response.request.repay(response.credit_bytes)
        self._room.set()

    def _cancel_requests(self) -> None:
        for request in self._open:
            request.cancel()
            request.waiting = None
        self._open.clear()
        self._ordered.clear()
        self._ready.clear()
