"""Assembles a call's request messages from HTTP/2 frames, and applies flow control to them.

A message is a 5-byte prefix, with a flag for compression and the size, and then its bytes. Frames
may divide messages anywhere.
"""

import struct
from time import monotonic
from typing import Final, Protocol

from shoal.errors import Code, ShoalError
from shoal.frontend.grpc.statuses import GrpcError, Status
from shoal.frontend.grpc.transport.admission import Ticket
from shoal.frontend.grpc.transport.carrier import Carrier, SizeLimit
from shoal.frontend.inference.uploads import SPILL_AFTER_S, Upload

PREFIX: Final = struct.Struct(">BI")
PREFIX_BYTES: Final = PREFIX.size

_LARGE_BYTES: Final = 32 << 10  # A larger message needs admission, and is received as an `Upload`.
_PEEK_BYTES: Final = 4096  # How much of it is searched for the start of its tensors.
# A connection's windows are narrowed once more of its messages wait than this. Until then, one
# that fits in a window arrives whole without admission, whatever other clients do.
_FEW_WAITING: Final = 4


class MessageSink(Protocol):
    """The call that a reader works for."""

    wants_message: bool
    size_limit: SizeLimit

    def tensor_offset(self, start: bytes) -> int | None: ...

    def deliver(self, message: bytes | Upload, compressed: int) -> None: ...

    def on_requests_ended(self) -> None: ...

    def on_read_error(self, error: Exception) -> None: ...


class MessageReader:
    """Holds what has arrived of a call's requests, charged to the frontend's budget.

    Bytes are acknowledged, which lets the client send more, only while the call wants another
    message and there is room for it. So a call that waits holds at most one window of bytes.
    """

    def __init__(self, sink: MessageSink, carrier: Carrier, stream: int) -> None:
        self.waiting_since_s = 0.0  # When the unfinished message began, or 0 if there is none.
        self._sink: MessageSink | None = sink  # None once the reader is closed.
        self._carrier = carrier
        self._stream = stream
        self._uploads = carrier.resources.uploads
        self._admission = carrier.resources.admission
        self._backlog = bytearray()  # What has arrived, and is not in `_upload`.
        self._charged_bytes = 0  # How much of the backlog the budget knows of.
        self._unacknowledged_bytes = 0
        self._ticket: Ticket | None = None  # Set from a large message's prefix to its end.
        self._upload: Upload | None = None  # Set from its admission.
        self._written_bytes = 0  # Of `_upload`, which may not have been told of the last ones.
        self._compressed = 0
        self._client_done = self._deferred = False

    def feed(self, frames: list[bytes], last: bool) -> None:
        self._unacknowledged_bytes += sum(map(len, frames))
        for data in frames:
            upload, start = self._upload, self._written_bytes
            end = start + len(data)
            # Nearly all of a large message's frames take this branch.
            if upload is not None and end <= len(upload.view) and not self._backlog:
                upload.view[start:end] = data
                self._written_bytes = end
            else:
                self._backlog += data
                if len(self._backlog) >= _PEEK_BYTES and not self._deferred:
                    self._advance()
                    if self._sink is None:
                        return
        self._client_done = last
        self._advance()

    def resume(self) -> None:
        """Go on reading in a later turn. Call it when the sink wants messages again."""
        if not self._deferred:
            self._deferred = True
            self._carrier.defer(self._advance_deferred)

    def on_admitted(self) -> None:
        self.waiting_since_s = monotonic()  # The wait was not the client's doing.
        self.resume()

    def refuse_upload(self, error: Exception) -> None:
        """Free the unfinished message and fail the call, if the reader holds anything."""
        if self._backlog or self._ticket is not None:
            self._fail(error)
        else:  # An idle stream need not be asked again, until it holds something.
            self._uploads.budget.remove_uploader(self)

    def check_time(self, now_s: float) -> None:
        if not self.waiting_since_s:
            return
        waited_s = now_s - self.waiting_since_s
        limit_s = self._carrier.resources.settings.http_read_timeout_secs
        if waited_s <= limit_s:
            if waited_s > SPILL_AFTER_S and self._upload is not None:
                self._upload.spill()
        elif self._ticket is None or self._ticket.admitted:
            self._fail(late_request_error(limit_s))
        else:
            self._uploads.budget.count_refusal()
            message = f"the request waited {limit_s:g} s for memory (--max-buffered-bytes)"
            self._fail(ShoalError(message, Code.UNAVAILABLE))

    def close(self) -> None:
        self._sink = None
        self._backlog.clear()
        self._charge_backlog()
        if (upload := self._end_upload()) is not None:
            upload.close()
        self._uploads.budget.remove_uploader(self)
        self._acknowledge()

    def _advance_deferred(self) -> None:
        self._deferred = False
        self._advance()

    def _advance(self) -> None:
        """Deliver the complete messages, for as long as the sink and this turn allow."""
        try:
            while (sink := self._sink) is not None and (sink.wants_message or self._ticket):
                if not self._take_message(sink):
                    self._await_more(sink)
                    break
                if self._backlog and monotonic() > self._carrier.turn_ends_s:
                    self.resume()
                    break
            self._charge_backlog()
        except Exception as error:
            self._fail(error)

    def _take_message(self, sink: MessageSink) -> bool:
        """Deliver the next message and return True, or take in as much of it as has come."""
        backlog = self._backlog
        if self._upload is None:
            if len(backlog) < PREFIX_BYTES:
                return False
            self._compressed, size_bytes = PREFIX.unpack_from(backlog)
            if size_bytes > sink.size_limit.size_bytes:
                raise sink.size_limit.error()
            if len(backlog) >= (end := PREFIX_BYTES + size_bytes):
                message = bytes(memoryview(backlog)[PREFIX_BYTES:end])
                del backlog[:end]
                self._end_upload()
                sink.deliver(message, self._compressed)
                return True
            if size_bytes <= _LARGE_BYTES or len(backlog) < _PEEK_BYTES:
                return False
            self._begin_upload(sink, size_bytes)
        if (upload := self._upload) is None:
            return False
        if not self._fill(upload):
            return False
        self._end_upload()
        sink.deliver(upload, self._compressed)
        return True

    def _begin_upload(self, sink: MessageSink, size_bytes: int) -> None:
        """Apply for admission, and allocate the message's memory once that is granted."""
        carrier, admission = self._carrier, self._admission
        arrived_bytes = len(self._backlog)  # The prefix too, since the budget is charged for it.
        if self._ticket is None:
            self._ticket = admission.apply(self, carrier, size_bytes, arrived_bytes)
            self._uploads.budget.add_uploader(self)
        if not self._ticket.admitted:
            admission.note_arrival(self._ticket, arrived_bytes)
            if admission.count_waiting(carrier) > _FEW_WAITING:
                carrier.session.set_narrow(True)
            return
        del self._backlog[:PREFIX_BYTES]
        start = bytes(self._backlog[:_PEEK_BYTES])
        offset = None if self._compressed else sink.tensor_offset(start)
        session = None if offset is None else carrier.resources.link.current
        self._upload = Upload(self._uploads, size_bytes, session, offset or 0)
        self._written_bytes = 0

    def _fill(self, upload: Upload) -> bool:
        """Move the backlog into the upload, charge all that is new, and say if it is complete."""
        assert self._ticket is not None
        if part := self._backlog[: len(upload.view) - self._written_bytes]:
            start = self._written_bytes
            self._written_bytes += len(part)
            upload.view[start : self._written_bytes] = part
            del self._backlog[: len(part)]
            self._charge_backlog()
        self._admission.note_arrival(self._ticket, self._written_bytes)
        return upload.fill(self._written_bytes - upload.filled_bytes)

    def _end_upload(self) -> Upload | None:
        upload, ticket = self._upload, self._ticket
        self._upload = self._ticket = None
        self.waiting_since_s = 0.0
        if ticket is not None:
            self._admission.release(ticket)
        return upload

    def _await_more(self, sink: MessageSink) -> None:
        is_partial = bool(self._backlog) or self._ticket is not None
        if self._client_done:
            if is_partial:
                raise ShoalError("the call ended in the middle of a request", Code.INTERNAL)
            sink.on_requests_ended()
            return
        if is_partial and not self.waiting_since_s:
            self.waiting_since_s = monotonic()
        if self._ticket is None or self._ticket.admitted:
            self._acknowledge()

    def _charge_backlog(self) -> None:
        more_bytes = len(self._backlog) - self._charged_bytes
        if more_bytes > 0:
            self._uploads.charge(more_bytes)
            self._uploads.budget.add_uploader(self)
        elif more_bytes:
            self._uploads.refund(-more_bytes)
        self._charged_bytes += more_bytes

    def _acknowledge(self) -> None:
        self._carrier.session.acknowledge(self._stream, self._unacknowledged_bytes)
        self._unacknowledged_bytes = 0

    def _fail(self, error: Exception) -> None:
        if (sink := self._sink) is not None:
            self.close()
            sink.on_read_error(error)


def late_request_error(limit_s: float) -> GrpcError:
    message = f"the request did not arrive in {limit_s:g} s (--http-read-timeout-secs)"
    return GrpcError(Status.DEADLINE_EXCEEDED, message)
