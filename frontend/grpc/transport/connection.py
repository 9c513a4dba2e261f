"""One client's HTTP/2 connection, which carries any number of calls at once."""

import asyncio
import logging
import math
import random
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from itertools import islice
from time import monotonic
from typing import Final, Protocol, cast

from shoal.errors import Code, ShoalError
from shoal.frontend.grpc.transport.call import GrpcCall
from shoal.frontend.grpc.transport.carrier import (
    MAX_OPEN_CALLS,
    RESERVED_CALLS,
    UNCOUNTED_BYTES,
    CallResources,
    Carrier,
)
from shoal.frontend.grpc.transport.head import NO_HEAD, CallHead, read_head
from shoal.frontend.grpc.transport.http2 import Fields, Http2Code, Http2Session
from shoal.frontend.grpc.transport.keepalive import KeepAlive
from shoal.frontend.grpc.transport.writer import FrameWriter
from shoal.frontend.security.tls import HANDSHAKE_LIMIT_S
from shoal.frontend.sockets.transports import has_unsent_bytes, reset

logger = logging.getLogger(__name__)

BeginCall = Callable[[Carrier, int, CallHead], GrpcCall]  # The number is the HTTP/2 stream's.

TURN_S: Final = 0.004  # How long one connection may keep the event loop before others get it.
_CHECK_S: Final = 0.02  # How long it may spend in one tick on ending calls that are late.
_MAX_EVICTION_STATUSES: Final = 256  # Its further calls get UNAVAILABLE from the closed socket.
# All connections share this receive buffer, since HTTP/2 copies what it needs before the next read.
_SCRATCH: Final = memoryview(bytearray(512 << 10))
# Frames that wait for a later turn take memory. While several connections have some, all reads are
# small, so that the others can have only a few.
_SMALL_SCRATCH: Final = _SCRATCH[: 4 << 10]
_FULL_READS_BYTES: Final = (len(_SCRATCH), len(_SMALL_SCRATCH))
_MAX_BEHIND: Final = 4
_MAX_SHARES: Final = 16  # Those connections also divide one turn, into at most this many shares.
_BURST_EVENTS: Final = 40  # Each small call is two. A full read of large frames has fewer.
# While a client reads nothing, it may still send this many frames that could need an answer.
# libnghttp2 refuses some frames without an event, so bytes are counted too.
_MAX_UNANSWERED_EVENTS: Final = 4096
_BYTES_PER_EVENT: Final = 256
# The last GOAWAY waits for the answer to a ping: this long if the client is silent, and at most
# the second time if it is still sending.
_SILENT_GOAWAY_S, _MAX_GOAWAY_S = 1.0, 5.0
# After its last write, a connection waits this long for the client to close. Closing first would
# answer the client's next frame with a TCP reset, which discards responses that it has not read.
_LINGER_S: Final = 1.0
_KEEPALIVE_PING, _GOAWAY_PING = b"are you?", b"go away!"
_AGE_JITTER: Final = 0.1  # Clients that connected together do not all reconnect together.


class _Stage(Enum):
    OPEN = auto()
    GOAWAY_ANNOUNCED = auto()  # The client may not have heard yet, so new calls are still served.
    GOAWAY_SENT = auto()  # Only the open calls are served.
    ENDED = auto()  # Nothing more is read or written.


class ConnectionPool(Protocol):
    """What a connection needs of the port that accepted it."""

    resources: CallResources
    begin_call: BeginCall
    stopping: bool
    behind: "set[GrpcConnection]"  # Those with frames that wait for a later turn.

    def opened(self, connection: "GrpcConnection") -> None: ...

    def closed(self, connection: "GrpcConnection") -> None: ...


class GrpcConnection(asyncio.BufferedProtocol):
    """The asyncio protocol of one connection. Its port calls `check_time` every tick.

    Frames are handled for a few milliseconds at a time. If more are left, reading pauses and they
    wait for the next turn of the loop, so that no burst on one connection delays the others.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self.resources = pool.resources
        self.session: Http2Session[GrpcCall] = Http2Session(
            pool.resources.uploads.budget.limit_bytes
        )
        self.peer: tuple[str, int] | None = None
        self.received_s = self._opened_s = self.turn_ends_s = monotonic()
        self._pool = pool
        self._settings = pool.resources.settings
        self._keepalive = KeepAlive(self._settings)
        self._stage = _Stage.OPEN
        self._stage_since_s = self.received_s
        self._head = NO_HEAD  # The last call's, since the next one's is usually the same.
        self._deferred: deque[Callable[[], None]] = deque()
        self._work_scheduled = self._read_paused = False
        self._calls_stopped = False  # Whether the calls have heard that the frontend is stopping.
        self._unanswered_events = 0
        self._reads_end_s = 0.0  # The end of a turn that the next read belongs to, if any.
        age_s = self._settings.grpc_max_connection_age / 1000 or math.inf
        self._old_at_s = self.received_s + age_s * random.uniform(1 - _AGE_JITTER, 1 + _AGE_JITTER)

    @property
    def active_s(self) -> float:
        """When a byte last went in either direction."""
        return max(self.received_s, self.writer.written_s)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = transport.get_extra_info("peername")
        budget = self.resources.uploads.budget
        self.writer = FrameWriter(self.session, self._transport, budget, self._after_write)
        self._pool.opened(self)
        if transport.get_extra_info("ssl_object") is None:  # Otherwise the client speaks first.
            self.writer.write_soon()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _SCRATCH if len(self._pool.behind) < _MAX_BEHIND else _SMALL_SCRATCH

    def buffer_updated(self, nbytes: int) -> None:
        self.received_s = now_s = monotonic()
        if self.writer.stopped:
            return
        session = self.session
        # After a full read the loop makes another at once, so the two must share their turn.
        ends_s = self._reads_end_s or now_s + TURN_S
        self._reads_end_s = ends_s if nbytes in _FULL_READS_BYTES else 0.0
        session.receive(_SCRATCH[:nbytes], ends_s)
        if self.writer.blocked:
            self._unanswered_events += len(session.events) + nbytes // _BYTES_PER_EVENT
        if len(session.events) > _BURST_EVENTS and (scheduler := self.resources.link.current):
            scheduler.expect_burst()
        self._work(ends_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_serving()
        self.writer.close()
        self._pool.closed(self)

    def pause_writing(self) -> None:
        self.writer.pause()

    def resume_writing(self) -> None:
        self._unanswered_events = 0
        self.writer.resume()

    def defer(self, work: Callable[[], None]) -> None:
        if self._stage is not _Stage.ENDED:
            self._deferred.append(work)
            self._work_soon()

    def on_stream(self, stream: int, fields: Fields) -> GrpcCall:
        if fields != (head := self._head).fields:
            head = read_head(fields)
            if head.size_bytes <= UNCOUNTED_BYTES:
                self._head = head
        if stream > self.session.last_stream:  # Its client will repeat it, so it must not run here.
            call = GrpcCall(self, stream, head)
            call.fail(ShoalError("the connection is closing", Code.UNAVAILABLE))
            return call
        call = self._pool.begin_call(self, stream, head)
        if self._calls_stopped:
            call.on_stop()
        return call

    def on_ping(self) -> None:
        self._tell_keepalive_of_data()
        if not self._keepalive.allows_ping(monotonic(), bool(self.session.streams)):
            # Clients know this reason, and ping half as often after it.
            self.session.goaway(Http2Code.ENHANCE_YOUR_CALM, b"too_many_pings")
            self.session.ended = True

    def on_ping_answered(self, payload: bytes) -> None:
        if payload == _GOAWAY_PING and self._stage is _Stage.GOAWAY_ANNOUNCED:
            self._send_goaway()

    def evict(self, reason: str) -> None:
        """Free the socket at once. Every open call ends with UNAVAILABLE."""
        for call in list(islice(self.session.streams.values(), _MAX_EVICTION_STATUSES)):
            # An idle stream just loses its connection. Its client may not be reading, and would not
            # notice a status that lay behind an unread response.
            if any(True for _ in call.awaited()):
                call.fail(ShoalError(reason, Code.UNAVAILABLE))
        self.session.goaway(reason=reason.encode())
        self.writer.write()
        self._stop_serving()
        self._transport.close()
        asyncio.get_running_loop().call_soon(self._transport.abort)

    def refuse(self) -> None:
        """Close a connection that has only just been accepted."""
        self._stop_serving()
        self._transport.abort()

    def check_time(self, now_s: float) -> None:
        """Enforce whichever time limits apply, and send the client away if the port is stopping."""
        settings, session = self._settings, self.session
        if self.writer.blocked or self.writer.stopped or self._transport.is_closing():
            self._check_closing(now_s)
        if self.writer.stopped:
            return
        if not session.greeted:
            limit_s = _SILENT_GOAWAY_S if self._pool.stopping else HANDSHAKE_LIMIT_S
            if now_s - self._opened_s > min(limit_s, settings.http_read_timeout_secs):
                self._transport.abort()
            return
        if session.streams:
            self._check_calls(now_s)
        if session.is_narrow and not self.resources.admission.count_waiting(self):
            session.set_narrow(False)
            self.writer.write_soon()
        self._check_keepalive(now_s)
        self._check_age(now_s)

    def _check_calls(self, now_s: float) -> None:
        calls = list(self.session.streams.values())
        # A refused call stays open until its status is written, so those need a limit too.
        is_crowded = self.resources.open_calls > 2 * MAX_OPEN_CALLS
        if is_crowded and self.writer.blocked and len(calls) > RESERVED_CALLS:
            reset(self._transport)
            return
        ends_s = monotonic() + _CHECK_S
        for call in calls:
            call.check_time(now_s)
            if monotonic() > ends_s:
                break

    def _check_closing(self, now_s: float) -> None:
        waited_s = now_s - self.writer.written_s
        if waited_s > self._settings.http_read_timeout_secs:
            reset(self._transport)
        elif not self.writer.blocked and waited_s > _LINGER_S:
            if has_unsent_bytes(self._transport):
                return
            self._transport.abort()

    def _check_keepalive(self, now_s: float) -> None:
        self._tell_keepalive_of_data()
        if self._keepalive.is_dead(now_s, self.received_s):
            reset(self._transport)
        elif self._keepalive.should_ping(now_s, self.received_s, bool(self.session.streams)):
            self.session.ping(_KEEPALIVE_PING)
            self.writer.write_soon()

    def _check_age(self, now_s: float) -> None:
        settings = self._settings
        if self._stage is _Stage.OPEN:
            idle_s = 0 if self.session.streams else now_s - self.active_s
            is_old = now_s > self._old_at_s or self.session.is_worn_out
            if is_old or idle_s > settings.http_keep_alive_secs or self._pool.stopping:
                self._announce_goaway()
            return
        if self._stage is _Stage.GOAWAY_ANNOUNCED:
            silent_s = now_s - max(self.received_s, self._stage_since_s)
            if silent_s > _SILENT_GOAWAY_S or now_s - self._stage_since_s > _MAX_GOAWAY_S:
                self._send_goaway()
        elif not self.session.streams and now_s - self._stage_since_s > _MAX_GOAWAY_S:
            self._end()  # libnghttp2 would wait for ever for headers that have only begun.
        else:
            self._stop_calls()
        if 0 < settings.grpc_max_connection_age_grace / 1000 < now_s - self._old_at_s:
            self.evict("the connection is too old (--grpc-max-connection-age-grace)")

    def _tell_keepalive_of_data(self) -> None:
        if self.writer.sent_data:
            self.writer.sent_data = False
            self._keepalive.note_data()

    def _announce_goaway(self) -> None:
        """Ask the client to make its next calls elsewhere, and close when the open ones are over.

        A call that crossed a GOAWAY would be lost. So the first GOAWAY only warns, and is followed
        by a ping. Once that is answered, no call is on its way, and the second is sent.
        """
        self._enter(_Stage.GOAWAY_ANNOUNCED)
        self.session.announce_goaway()
        self.writer.write()  # libnghttp2 would put the ping first.
        self.session.ping(_GOAWAY_PING)
        self.writer.write_soon()

    def _send_goaway(self) -> None:
        self._enter(_Stage.GOAWAY_SENT)
        self.session.goaway()
        self.writer.write_soon()
        self._stop_calls()

    def _stop_calls(self) -> None:
        if self._pool.stopping and not self._calls_stopped:
            self._calls_stopped = True
            for call in self.session.streams.values():
                self.defer(call.on_stop)

    def _enter(self, stage: _Stage) -> None:
        self._stage, self._stage_since_s = stage, monotonic()

    def _after_write(self) -> None:
        if self._work_scheduled:
            return
        if self.session.events or self.session.ended or self._read_paused:
            self._work(monotonic() + TURN_S)

    def _work_soon(self) -> None:
        if not self._work_scheduled:
            self._work_scheduled = True
            asyncio.get_running_loop().call_soon(self._work_deferred)

    def _work_deferred(self) -> None:
        self._work_scheduled, self._reads_end_s = False, 0.0
        if self._stage is not _Stage.ENDED:
            shares = min(len(self._pool.behind), _MAX_SHARES) or 1
            self._work(monotonic() + TURN_S / shares)

    def _work(self, ends_s: float) -> None:
        """Handle frames and deferred work for one turn, and arrange for whatever is left."""
        session, deferred = self.session, self._deferred
        self.turn_ends_s = ends_s
        try:
            while deferred and monotonic() < ends_s:
                deferred.popleft()()
            session.dispatch(self, ends_s)
        except Exception:
            logger.exception("cannot serve a gRPC connection")
            self._stop_serving()
            reset(self._transport)
            return
        if session.has_output and not self.writer.blocked:
            self.writer.write_soon()
        elif session.ended:
            self._end()
            return
        if deferred or session.events or self._read_paused or self._unanswered_events:
            self._pace_reading()

    def _pace_reading(self) -> None:
        if is_behind := bool(self._deferred or self.session.events):
            self._work_soon()
        (self._pool.behind.add if self.session.events else self._pool.behind.discard)(self)
        pause = is_behind or self._unanswered_events > _MAX_UNANSWERED_EVENTS
        if pause != self._read_paused and not self._transport.is_closing():
            self._read_paused = pause
            (self._transport.pause_reading if pause else self._transport.resume_reading)()

    def _end(self) -> None:
        self._stop_serving()
        if not self._transport.is_closing():
            if self._read_paused:
                self._transport.resume_reading()
            self._transport.write_eof()

    def _stop_serving(self) -> None:
        self._enter(_Stage.ENDED)
        self.session.close_streams(monotonic() + TURN_S)
        self._deferred.clear()
        self._pool.behind.discard(self)
        self.writer.stop()
        if self.session.streams:
            asyncio.get_running_loop().call_soon(self._stop_serving)
