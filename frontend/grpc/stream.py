"""One `ModelStreamInfer` call: many requests, and their responses in Triton's order.

Responses of models that are not decoupled leave in the order of their requests, whichever models
those are. A decoupled model's leave as they come, and wait for nothing else.
"""

from collections import deque
from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from shoal.frontend.buffers import NO_ROOM
from shoal.frontend.grpc.framing import tensor_offset
from shoal.frontend.grpc.response import encode_notice
from shoal.frontend.grpc.statuses import GrpcError, Status, status_of, stopping_error
from shoal.frontend.grpc.submission import InferenceService, Submission
from shoal.frontend.grpc.transport.call import GrpcCall
from shoal.frontend.grpc.transport.carrier import Carrier
from shoal.frontend.grpc.transport.head import CallHead
from shoal.frontend.inference.uploads import Upload
from shoal.ipc.credit import UnsentCredit

# At either of these limits, the stream reads no more requests until it has answered some.
MAX_REQUESTS: Final = 1024  # A request counts from when it is read to its last response.
# The size of unanswered requests and unwritten responses. Responses to requests that were already
# read can still pass it, and only the frontend's --max-buffered-bytes bounds those.
MAX_HELD_BYTES: Final = 128 << 20

# With this header, a model's error ends the whole stream.
_STRICT_HEADER: Final = (b"triton_grpc_error", b"true")


class _StreamResponse(Struct, gc=False):
    """A response, from when it is encoded until it has been written."""

    request: Submission
    data: bytes  # Emptied once HTTP/2 has it.
    size_bytes: int
    last: bool = True
    credit_bytes: int = 0  # The credit that the model gets once this response is written.
    fatal: GrpcError | None = None  # If set, the stream ends with this instead.


class _OpenRequest(Struct, gc=False):
    """What the stream knows of a request, from when it is read until it is answered in full."""

    size_bytes: int
    credit: UnsentCredit | None = None  # Only for a decoupled model.
    waiting: _StreamResponse | None = None  # A response that waits for earlier ones.


class InferStream(GrpcCall):
    """Submits each request as it arrives, and sends each response when its turn has come."""

    def __init__(
        self, service: InferenceService, carrier: Carrier, stream: int, head: CallHead
    ) -> None:
        super().__init__(carrier, stream, head)
        self.requests_stream = True
        self._service = service
        self._encoder = service.choose_encoder(self)
        self._strict = _STRICT_HEADER in head  # Whether a model's error ends the stream.
        self._open: dict[Submission, _OpenRequest] = {}
        self._ordered: deque[_OpenRequest] = deque()  # Must be answered in this order.
        self._unwritten: deque[_StreamResponse] = deque()  # Sent, in this order.
        self._held_bytes = 0  # What counts towards `MAX_HELD_BYTES`.
        self._decoding = False  # The next request must not overtake the one that is being decoded.
        self._input_ended = False
        self._final_error: Exception | None = None  # Ends the stream, once all are answered.

    def tensor_offset(self, start: bytes) -> int:
        return tensor_offset(start)

    def on_message(self, message: bytes | Upload, compressed: bool) -> None:
        request = Submission(self._service, self, self._encoder)
        size_bytes = len(message.view if isinstance(message, Upload) else message)
        self._open[request] = _OpenRequest(size_bytes)
        self._held_bytes += size_bytes
        self._decoding = True
        request.start(self, message, compressed)
        self.wants_message = self._has_room()

    def on_requests_ended(self) -> None:
        self._end_input(None)

    def on_read_error(self, error: Exception) -> None:
        self._end_input(GrpcError(*status_of(error)))

    def on_stop(self) -> None:
        """Answer the requests that have been read, and then end."""
        self._end_input(stopping_error())

    def on_written(self, count: int) -> None:
        for _ in range(count):
            self._settle(self._unwritten.popleft())
        self._carry_on()

    def on_end(self, error: Exception | None) -> None:
        for request, state in self._open.items():
            request.cancel()
            if state.waiting is not None:
                self.unread.remove(state.waiting.size_bytes)
                state.waiting = None
        self._open.clear()
        self._ordered.clear()
        self._unwritten.clear()

    def awaited(self) -> Iterable[str]:
        return (request.names.model for request in self._open)

    def on_unreadable(self, request: Submission, error: Exception) -> None:
        del self._open[request]
        self.on_read_error(error)

    def on_begun(self, request: Submission, refusal: Exception | None) -> None:
        self._decoding = False
        state = self._open[request]
        # Inputs that were compressed, or lie in a client's regions, count in full.
        if request.input_bytes > state.size_bytes:
            self._held_bytes += request.input_bytes - state.size_bytes
            state.size_bytes = request.input_bytes
        if request.decoupled:
            state.credit = UnsentCredit()
        else:
            self._ordered.append(state)
        if refusal is not None:  # As in Triton, this does not end even a strict stream.
            data = encode_notice(request.names.id, error=status_of(refusal)[1])
            self._put(_StreamResponse(request, data, len(data)))
        self._carry_on()

    def on_result(
        self, request: Submission, result: bytes | Exception, final: bool, credit_bytes: int
    ) -> None:
        names, fatal = request.names, None
        if isinstance(result, Exception):
            status, text = status_of(result)
            fatal = GrpcError(status, text) if self._strict else None
            # A client takes an empty message for a success.
            result = encode_notice(names.id, names.model, names.version, final, text or status.name)
        elif not result and names.wants_empty_final:
            result = encode_notice(names.id, names.model, names.version, True)
        self._put(_StreamResponse(request, result, len(result), final, credit_bytes, fatal))

    def _put(self, response: _StreamResponse) -> None:
        """Send a response, after those of earlier requests unless it is decoupled."""
        if not self.unread.has_room(response.size_bytes):
            self.fail(GrpcError(Status.RESOURCE_EXHAUSTED, f"the stream was ended: {NO_ROOM}"))
        if self.ended:
            return
        state = self._open[response.request]
        self._held_bytes += response.size_bytes - (state.size_bytes if response.last else 0)
        if state.credit is not None:
            self._send(response)
            return
        state.waiting = response
        self.unread.add(response.size_bytes)
        ordered = self._ordered
        while ordered and (first := ordered[0].waiting) is not None:
            ordered.popleft().waiting = None
            self.unread.remove(first.size_bytes)
            self._send(first)

    def _send(self, response: _StreamResponse) -> None:
        if response.fatal is not None:
            self.fail(response.fatal)
        elif response.data:
            data, response.data = response.data, b""
            self._unwritten.append(response)
            self.send(data)
        else:  # The request has ended, and the client is not to be told.
            self._settle(response)
            self._carry_on()

    def _settle(self, response: _StreamResponse) -> None:
        self._held_bytes -= response.size_bytes
        if response.last:
            del self._open[response.request]
        elif (state := self._open.get(response.request)) is not None and state.credit is not None:
            due_bytes = state.credit.add(response.credit_bytes)
            if due_bytes:
                response.request.give_credit(due_bytes)

    def _has_room(self) -> bool:
        is_full = len(self._open) >= MAX_REQUESTS or self._held_bytes >= MAX_HELD_BYTES
        return not is_full and not self._decoding

    def _end_input(self, error: Exception | None) -> None:
        if not self._input_ended:
            self._input_ended, self._final_error = True, error
            self.stop_reading()
        self._carry_on()

    def _carry_on(self) -> None:
        """Read on if there is room again, or end if all is answered and no more will be read."""
        if not self._input_ended:
            if not self.wants_message and self._has_room():
                self.resume_reading()
        elif self._open:
            return
        elif self._final_error is None:
            self.finish()
        else:
            self.fail(self._final_error)
