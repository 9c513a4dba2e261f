"""One gRPC call on the wire: its requests, responses, status and deadline."""

import asyncio
from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import Final

from shoal.errors import Code, ShoalError, quote
from shoal.frontend.buffers import NO_ROOM, SMALL_BYTES, no_room_error
from shoal.frontend.grpc.call_log import CallRecord
from shoal.frontend.grpc.statuses import GrpcError, Status, percent_encoded, status_of
from shoal.frontend.grpc.transport.carrier import (
    MAX_OPEN_CALLS,
    RESERVED_CALLS,
    UNCOUNTED_BYTES,
    Carrier,
)
from shoal.frontend.grpc.transport.head import ENCODINGS, NO_HEAD, CallHead
from shoal.frontend.grpc.transport.http2 import Fields, Http2Code
from shoal.frontend.grpc.transport.reader import (
    PREFIX,
    PREFIX_BYTES,
    MessageReader,
    late_request_error,
)
from shoal.frontend.grpc.transport.unread import UnreadResponses
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.sockets.transports import reset
from shoal.ipc.reports.models import Refusal

# A client reports a reset as CANCELLED unless its own deadline has passed, and timers on both sides
# round to milliseconds. So a call whose deadline has passed is reset only this much later.
_RESET_DELAY_S: Final = 0.1
_HEAD: Final = ((b":status", b"200"), (b"content-type", b"application/grpc"))
# A refusal lists the encodings, since it may be of one that is not supported.
_REFUSAL_HEAD: Final = (*_HEAD, (b"grpc-accept-encoding", b",".join((b"identity", *ENCODINGS))))
_OK: Final = Status.OK  # Looking up an enum's member is slow before Python 3.12.
_NOT_GRPC_HEAD: Final = ((b":status", b"415"),)
_OK_TRAILERS: Final = ((b"grpc-status", b"0"),)


class GrpcCall:
    """The base of every method's calls. A subclass overrides the methods that come first.

    A call *ends* when its status is decided, and *closes* when HTTP/2 is done with its stream.
    Responses are given to it with their prefix, as `framed` makes them, so none is copied for that.
    """

    __slots__ = (
        "_client_done", "_deadline", "_head_bytes", "_reader", "_reading", "_response_head",
        "_since_s", "_stream", "_unread", "carrier", "ended", "head", "record", "requests_stream",
        "size_limit", "wants_message",
    )  # fmt: skip

    def __init__(self, carrier: Carrier, stream: int, head: CallHead) -> None:
        self.carrier = carrier
        self.head = head
        self.size_limit = carrier.resources.size_limit
        self.requests_stream = False
        self.wants_message = True  # While this is false, requests wait. See `resume_reading`.
        self.ended = False
        self.record: CallRecord | None = None  # Set only if there is an access log.
        self._stream = stream
        self._since_s = carrier.received_s  # When the call began, and later when it ended.
        self._reading = True  # False once all further bytes from the client are to be dropped.
        self._client_done = False
        self._response_head: Fields | None = _HEAD  # None once it has been sent.
        self._reader: MessageReader | None = None
        self._unread: UnreadResponses | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._head_bytes = 0  # What the metadata has been charged.
        carrier.resources.open_calls += 1

    def on_message(self, message: bytes | Upload, compressed: bool) -> None:
        """Take a request. An `Upload` is closed afterwards, unless this has taken it."""
        raise NotImplementedError

    def on_requests_ended(self) -> None:
        """The client has sent its last request, and all have been passed on."""
        self.fail(ShoalError("the call ended without a request", Code.INTERNAL))

    def on_read_error(self, error: Exception) -> None:
        """No more requests can be read."""
        self.fail(error)

    def on_written(self, count: int) -> None:
        """This many more of the responses given to `send` have left for the client."""

    def on_end(self, error: Exception | None) -> None:
        """Cancel any work for the call. `error` is what it was failed with, if anything."""

    def on_stop(self) -> None:
        """The frontend is stopping. A call that could go on for ever must wind up."""

    def tensor_offset(self, start: bytes) -> int | None:
        """Given the start of a large request, return where its tensors begin, if it has any."""
        return None

    def awaited(self) -> Iterable[str]:
        """Return the models, or else the method, that the client is waiting for."""
        return ()

    def start(self) -> None:
        """Apply the limits that every call has. Raises to refuse the call."""
        head, resources, session = self.head, self.carrier.resources, self.carrier.session
        if resources.open_calls > MAX_OPEN_CALLS and len(session.streams) >= RESERVED_CALLS:
            resources.link.count_refusal(Refusal.CONNECTIONS)
            raise ShoalError(f"the frontend has {MAX_OPEN_CALLS} calls already", Code.UNAVAILABLE)
        if head.size_bytes > UNCOUNTED_BYTES:
            resources.uploads.charge(head.size_bytes)
            self._head_bytes = head.size_bytes
        if head.timeout_s is not None:  # Thousands may expire together, so they take turns.
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(head.timeout_s, self.carrier.defer, self._expire)

    def compress_responses(self, encoding: bytes) -> None:
        """Say how the responses that are marked as compressed were. Call it before the first."""
        self._response_head = (*_HEAD, (b"grpc-encoding", encoding))

    def respond(self, response: bytes) -> None:
        """Send the call's only response, and end it."""
        if self.ended:
            return
        if len(response) > UNCOUNTED_BYTES:
            if self.unread.has_room(len(response)):
                self.send(response)
                self.finish()
            else:
                self.fail(no_room_error())
            return
        carrier = self.carrier
        carrier.session.send(self._stream, self._response_head, response, _OK_TRAILERS)
        self._response_head = None
        if self.record is not None:
            self.record.response_bytes += len(response) - PREFIX_BYTES
        # With no other call on the connection, there is nothing to wait for and write with it.
        self._end(_OK, None, len(carrier.session.streams) == 1)

    def send(self, response: bytes) -> None:
        """Send one of several responses. The caller must have asked `unread` for room."""
        if self.ended:
            return
        carrier = self.carrier
        if len(response) > SMALL_BYTES:
            carrier.session.send_last(self._stream)
        carrier.session.send(self._stream, self._response_head, response, None)
        self._response_head = None
        if self.record is not None:
            self.record.response_bytes += len(response) - PREFIX_BYTES
        self.unread.note_queued(len(response))
        carrier.writer.watchers[self._after_write] = None
        carrier.writer.write_soon()

    def finish(self) -> None:
        """End the call with OK, after the responses that have been sent."""
        if not self.ended:
            self._send_status(_OK_TRAILERS)
            self._end(_OK, None)

    def fail(self, error: Exception) -> None:
        """End the call with this error's status, after the responses that have been sent."""
        if not self.ended:
            status, text = status_of(error)
            code = b"%d" % status
            self._send_status(((b"grpc-status", code), (b"grpc-message", percent_encoded(text))))
            self._end(status, error)

    def resume_reading(self) -> None:
        self.wants_message = True
        if self._reader is not None:
            self._reader.resume()

    def stop_reading(self) -> None:
        """Drop whatever has arrived and not been passed on, and all that arrives later."""
        self._reading = False
        if (reader := self._reader) is not None:
            self._reader = None
            reader.close()

    @property
    def unread(self) -> UnreadResponses:
        if self._unread is None:
            self._unread = UnreadResponses(self.carrier, self._stream, self._drop)
        return self._unread

    def on_data(self, frames: list[bytes], last: bool) -> None:
        self._client_done = last
        if (reader := self._reader) is None:
            carrier, data = self.carrier, frames[0]
            if not self._reading:
                carrier.session.acknowledge(self._stream, sum(map(len, frames)))
                return
            # The usual call has one small request, in one frame, and needs no reader.
            size_bytes = len(data) - PREFIX_BYTES
            if (
                not self.requests_stream
                and 0 <= size_bytes <= self.size_limit.size_bytes
                and PREFIX.unpack_from(data)[1] == size_bytes
            ):
                self._reading = False
                carrier.session.acknowledge(self._stream, sum(map(len, frames)))
                self.deliver(data[PREFIX_BYTES:], data[0])
                return
            reader = self._reader = MessageReader(self, carrier, self._stream)
        reader.feed(frames, last)

    def deliver(self, message: bytes | Upload, compressed: int) -> None:
        if self._reading and not self.requests_stream:  # As in gRPC, a second request is ignored.
            self.stop_reading()
        if self.record is not None:
            self.record.request_bytes += len(message.view if type(message) is Upload else message)
        try:
            if compressed:
                self._check_compression(compressed)
            self.on_message(message, compressed == 1)
        except Exception as error:
            self.stop_reading()
            self.on_read_error(error)
        if type(message) is Upload:
            message.close()

    def on_closed(self) -> None:
        resources = self.carrier.resources
        resources.open_calls -= 1
        if not self.ended:
            self._client_done = True
            self._end(Status.DEADLINE_EXCEEDED if self._is_due() else Status.CANCELLED, None)
        if self._deadline is not None:
            self._deadline.cancel()
        if self._unread is not None:
            self._unread.close()
        if self._head_bytes:
            resources.uploads.refund(self._head_bytes)

    def check_time(self, now_s: float) -> None:
        """Enforce --http-read-timeout-secs, on sending a request and on reading a lone response."""
        limit_s = self.carrier.resources.settings.http_read_timeout_secs
        if self._reader is not None:
            self._reader.check_time(now_s)
        if self.requests_stream or now_s - self._since_s <= limit_s:
            return
        if self.ended:
            if self._unread is None or now_s - self._unread.progressed_s > limit_s:
                self._reset(Http2Code.CANCEL)
        elif self._reading and (self._reader is None or not self._reader.waiting_since_s):
            self.fail(late_request_error(limit_s))

    def _check_compression(self, flag: int) -> None:
        encoding = self.head.request_encoding
        if flag == 1 and encoding in ENCODINGS:
            return
        if flag != 1:
            raise GrpcError(Status.INTERNAL, f"a message begins with {flag}, and not with 0 or 1")
        if encoding in (None, b"identity"):
            raise GrpcError(Status.INTERNAL, "a message is compressed, but has no grpc-encoding")
        name = quote((encoding or b"").decode("latin-1"))
        text = f"grpc-encoding {name} is not supported; use gzip or deflate"
        raise GrpcError(Status.UNIMPLEMENTED, text)

    def _send_status(self, trailers: Fields) -> None:
        if self._response_head is None:
            self.carrier.session.send(self._stream, None, b"", trailers)
        else:
            head = _REFUSAL_HEAD if self.head.is_grpc else _NOT_GRPC_HEAD
            self.carrier.session.send_only_headers(self._stream, (*head, *trailers))

    def _end(self, status: Status, error: Exception | None, at_once: bool = False) -> None:
        self.ended, self._since_s = True, monotonic()
        writer = self.carrier.writer
        writer.sent_data = True
        if self._reading:
            self.stop_reading()
        if not self._client_done:
            writer.watchers[self._after_write] = None
        self.on_end(error)
        self.head = NO_HEAD  # The stream may stay open for long, and a refused one is not charged.
        if self.record is not None:
            self.record.log(status)
        if at_once:
            writer.write()
        else:
            writer.write_soon()

    def _after_write(self) -> bool:
        """Follow up on a write to the socket, and return whether to do so after the next."""
        session, stream = self.carrier.session, self._stream
        if self._unread is not None and (count := self._unread.take_written()) and not self.ended:
            self.on_written(count)
        if session.queued_bytes(stream):
            return True
        if not self.ended or self._client_done or stream not in session.streams:
            return False
        # The client is still sending. A reset stops it, but would overtake a status that is queued.
        if session.has_output or (self._response_head is None and not session.can_send(stream)):
            return True
        # If it were queued now, the calls that are asked next would take it for their status.
        self.carrier.defer(partial(self._reset, Http2Code.NO_ERROR))
        return False

    def _is_due(self) -> bool:
        """Whether the deadline is so near that it is probably why the client cancelled."""
        timeout_s = self.head.timeout_s
        return timeout_s is not None and monotonic() - self._since_s > 0.98 * timeout_s - 0.005

    def _expire(self) -> None:
        self.fail(GrpcError(Status.DEADLINE_EXCEEDED, "Deadline Exceeded"))
        if self.carrier.session.queued_bytes(self._stream):  # The status waits behind responses.
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(_RESET_DELAY_S, self._reset, Http2Code.CANCEL)

    def _drop(self) -> None:
        self.fail(GrpcError(Status.RESOURCE_EXHAUSTED, f"the call was ended: {NO_ROOM}"))
        if self.carrier.session.queued_bytes(self._stream):
            self._reset(Http2Code.ENHANCE_YOUR_CALM)
            if self.carrier.writer.blocked:  # HTTP/2 frees responses only as it writes the reset.
                reset(self.carrier.writer.transport)

    def _reset(self, code: Http2Code) -> None:
        self.carrier.session.reset(self._stream, code)
        self.carrier.writer.write_soon()


def framed(message: bytes) -> bytes:
    return PREFIX.pack(False, len(message)) + message
