"""One connection's HTTP/2 state. This is the only module that imports ngh2.

ngh2 does no I/O: it is given bytes, and returns events and bytes to send. It processes a whole read
before any of its events is dispatched, so a stream or the connection may have closed by the time
that something is sent on it. Such a send is dropped, and the event that says why follows.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import chain
from time import monotonic
from typing import Any, Final, Generic, Protocol, TypeVar

import ngh2
from ngh2 import DataReceived, NGH2Error, RequestReceived, Setting, StreamClosed

from shoal.frontend.grpc.transport.header_spaces import allow_spaces_around_values
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES

Fields = Sequence[tuple[bytes, bytes]]

MAX_STREAMS: Final = 8192  # On one connection. A client queues any further calls by itself.
# How much a client may send on a stream before it must wait. An image fits in half of this, so it
# needs no WINDOW_UPDATE. Under a small budget the window is less, so that many can be full at once.
_WINDOW_BYTES: Final = 2 << 20
_WINDOWS_IN_BUDGET: Final = 256
_NARROW_WINDOW_BYTES: Final = 64 << 10  # The same, while memory is short.

# Only streams' windows hold a client back. A stream that waits must not block its neighbours.
_CONNECTION_WINDOW_BYTES: Final = 2**31 - 1
# libnghttp2 closes a connection after 1,000 resets, or 10,000 frames for closed streams. A client
# whose deadlines expire together sends that many. They cost no more here than other frames do.
_BURST_AND_RATE: Final = (1 << 20, 1 << 16)
# A few bytes of compressed headers can stand for kilobytes, and ngh2 expands all that it is given.
# So it gets a read in slices, and one that expands more than any real client's ends the connection.
_SLICE_BYTES: Final = 64 << 10
_MAX_EXPANSION: Final = 200  # A call of 25 bytes may repeat all 4 KiB of the compression table.
_FEW_EVENTS: Final = 128
# libnghttp2 visits every stream for each of these frames. A real client sends a few in all.
_COSTLY_EVENTS: Final = (ngh2.SettingsReceived, ngh2.GoAwayReceived)
_MAX_COSTLY_EVENTS: Final = 64  # In one slice.
_MAX_FIELDS_BYTES: Final = 2 * MAX_HEAD_BYTES
_CONFIGURATION: Final = ngh2.Configuration(
    auto_window_update=False,
    stream_reset_rate_limit=_BURST_AND_RATE,
    glitch_rate_limit=_BURST_AND_RATE,
    # Beyond these the connection is closed. Up to them, only the call is refused.
    max_inbound_header_list_size=_MAX_FIELDS_BYTES,
    max_inbound_header_count=_MAX_FIELDS_BYTES // 32,
)
_SETTINGS: Final[dict[Setting, int]] = {
    Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    Setting.MAX_HEADER_LIST_SIZE: _MAX_FIELDS_BYTES,
    Setting.NO_RFC7540_PRIORITIES: 1,  # Needed for `send_last`.
}
_LAST: Final = ngh2.Priority(urgency=7, incremental=True)


class Http2Code(IntEnum):
    """The reasons that Shoal gives for ending a stream or a connection."""

    NO_ERROR = ngh2.ErrorCode.NO_ERROR.value
    CANCEL = ngh2.ErrorCode.CANCEL.value
    ENHANCE_YOUR_CALM = ngh2.ErrorCode.ENHANCE_YOUR_CALM.value  # RESOURCE_EXHAUSTED, to gRPC.


class StreamListener(Protocol):
    def on_data(self, frames: list[bytes], last: bool) -> None:
        """Take some of the request. The bytes must be passed to `acknowledge`, now or later."""

    def on_closed(self) -> None:
        """The stream is over: both sides have ended it, or one has reset it."""


StreamT = TypeVar("StreamT", bound=StreamListener)
StreamT_co = TypeVar("StreamT_co", bound=StreamListener, covariant=True)


class SessionListener(Protocol[StreamT_co]):
    def on_stream(self, stream: int, fields: Fields) -> StreamT_co: ...

    def on_ping(self) -> None: ...

    def on_ping_answered(self, payload: bytes) -> None: ...


class Http2Session(Generic[StreamT]):
    """The server's side of one connection."""

    def __init__(self, budget_bytes: int) -> None:
        self.streams: dict[int, StreamT] = {}  # Those that are open, the oldest first.
        self.events: deque[Any] = deque()  # What `dispatch` has yet to pass on.
        self.greeted = False  # Whether the client's SETTINGS have come.
        self.ended = False  # Whether the connection should close, once its output is written.
        self.is_narrow = False
        self.last_stream = 2**31 - 1  # After `goaway`, the client is told that no later one ran.
        share_bytes = budget_bytes // _WINDOWS_IN_BUDGET
        self._window_bytes = max(min(_WINDOW_BYTES, share_bytes), _NARROW_WINDOW_BYTES)
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        allow_spaces_around_values(self._h2)
        self._h2.initiate_connection(_SETTINGS | {Setting.INITIAL_WINDOW_SIZE: self._window_bytes})
        self._h2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        # The bytes of responses that have not been framed yet: on one stream, or on all.
        self.queued_bytes = self._h2.queued_body_size

    def receive(self, data: memoryview, until_s: float) -> None:
        """Turn bytes into `events`. The session ends if they are not HTTP/2, or break a limit.

        Bytes that are left at `until_s` become an event, so give no more until all are dispatched.
        """
        try:
            for start in range(0, len(data), _SLICE_BYTES):
                if start and monotonic() > until_s:
                    self.events.append(bytes(data[start:]))
                    return
                self._h2.receive_data(part := data[start : start + _SLICE_BYTES])
                events = self._h2.events()
                if len(events) > _FEW_EVENTS and _is_flood(events, len(part)):
                    self._h2.terminate_connection(Http2Code.ENHANCE_YOUR_CALM)
                    return
                self.events += events
        except NGH2Error:
            self.ended = True
            self._h2.events()  # Frees the headers that it had expanded by then.

    def dispatch(self, listener: SessionListener[StreamT], until_s: float) -> None:
        """Pass on events in order, until there are no more or the monotonic clock says so."""
        events, streams = self.events, self.streams
        while events:
            kind = type(event := events.popleft())
            if kind is DataReceived:
                stream, frames = event.stream_id, [event.data]
                while events and type(events[0]) is kind and events[0].stream_id == stream:
                    frames.append((event := events.popleft()).data)
                streams[stream].on_data(frames, event.end_stream)
            elif kind is RequestReceived:
                stream = event.stream_id
                streams[stream] = opened = listener.on_stream(stream, event.headers)
                if event.end_stream:
                    opened.on_data([b""], True)
            elif kind is StreamClosed:
                if closed := streams.pop(event.stream_id, None):  # Unless its headers were invalid.
                    closed.on_closed()
            elif kind is ngh2.TrailersReceived:
                streams[event.stream_id].on_data([b""], True)
            elif kind is ngh2.PingReceived:
                listener.on_ping()
            elif kind is ngh2.PingAcknowledged:
                listener.on_ping_answered(event.opaque_data)
            elif kind is ngh2.SettingsReceived:
                self.greeted = True
            elif kind is ngh2.ConnectionClosed:
                self.ended = True
            elif kind is bytes:
                self.receive(memoryview(event), until_s)
            if events and monotonic() > until_s:
                return

    def close_streams(self, until_s: float) -> None:
        """End streams because the connection is over, until none is left or the clock says so."""
        self.events.clear()
        while self.streams and monotonic() < until_s:
            self.streams.popitem()[1].on_closed()

    @property
    def has_output(self) -> bool:
        try:
            return self._h2.want_write
        except NGH2Error:
            return False

    @property
    def is_worn_out(self) -> bool:
        """Whether the connection's window is running out, so that the client should reconnect.

        When a stream is reset in the middle of a frame, ngh2 never returns that frame's window.
        """
        with suppress(NGH2Error):
            return self._h2.local_window_size < _CONNECTION_WINDOW_BYTES // 4
        return False

    def take_output(self, limit_bytes: int) -> bytes:
        """Return bytes for the socket. This closes finished streams, so it also makes events."""
        try:
            data = self._h2.data_to_send(limit_bytes)
        except NGH2Error:
            self.ended = True
            return b""
        self.events += self._h2.events()
        return data

    def send(self, stream: int, head: Fields | None, data: bytes, trailers: Fields | None) -> None:
        """Queue a response's headers, some of its body, and its trailers. Each may be left out."""
        h2 = self._h2
        try:  # `suppress` would take as long as these three calls.
            if head is not None:
                h2.send_response(stream, head)
            if data:
                h2.send_data(stream, data)
            if trailers is not None:
                h2.send_trailers(stream, trailers)
        except NGH2Error:
            pass

    def send_only_headers(self, stream: int, fields: Fields) -> None:
        with suppress(NGH2Error):
            self._h2.send_response(stream, fields, end_stream=True)

    def send_last(self, stream: int) -> None:
        """Let other streams' data go first. Otherwise the oldest stream has the whole socket."""
        with suppress(NGH2Error):
            self._h2.set_stream_priority(stream, _LAST, ignore_client_signal=True)

    def can_send(self, stream: int) -> bool:
        """Whether flow control lets a DATA frame out on this stream, even an empty one."""
        with suppress(NGH2Error):
            return min(self._h2.remote_window_size, self._h2.stream_remote_window_size(stream)) > 0
        return False

    def acknowledge(self, stream: int, size_bytes: int) -> None:
        """Let the client send this much more."""
        try:  # noqa: SIM105 (This runs for every frame.)
            self._h2.acknowledge_received_data(size_bytes, stream)
        except NGH2Error:
            pass

    def set_narrow(self, is_narrow: bool) -> None:
        """Choose between the two sizes of window, for every stream, open or not."""
        if is_narrow != self.is_narrow:
            self.is_narrow = is_narrow
            size_bytes = _NARROW_WINDOW_BYTES if is_narrow else self._window_bytes
            with suppress(NGH2Error):
                self._h2.update_settings({Setting.INITIAL_WINDOW_SIZE: size_bytes})

    def reset(self, stream: int, code: Http2Code) -> None:
        """End a stream at once, and drop whatever is queued on it."""
        with suppress(NGH2Error):
            self._h2.reset_stream(stream, code)

    def ping(self, payload: bytes) -> None:
        with suppress(NGH2Error):
            self._h2.ping(payload)

    def announce_goaway(self) -> None:
        """Ask the client to open no more streams. Those that it does open are still served."""
        with suppress(NGH2Error):
            self._h2.send_shutdown_notice()

    def goaway(self, code: Http2Code = Http2Code.NO_ERROR, reason: bytes = b"") -> None:
        """Serve no further stream. The session ends when the open ones have."""
        unopened = (one.stream_id for one in self.events if type(one) is RequestReceived)
        self.last_stream = min(self.last_stream, max(chain(self.streams, unopened), default=0))
        with suppress(NGH2Error):
            self._h2.send_goaway(code, debug_data=reason)


def _is_flood(events: list[Any], size_bytes: int) -> bool:
    """Whether the events from this many bytes cost far more than any real client's."""
    header_bytes = costly_count = 0
    for event in events:
        kind = type(event)
        if kind is RequestReceived or kind is ngh2.TrailersReceived:
            header_bytes += sum(map(len, chain(*event.headers)))
        elif kind in _COSTLY_EVENTS:
            costly_count += 1
    return header_bytes > _MAX_EXPANSION * size_bytes or costly_count > _MAX_COSTLY_EVENTS
