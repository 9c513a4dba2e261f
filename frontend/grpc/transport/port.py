"""Owns a frontend's gRPC connections: their number, their time limits and their closing."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final

from shoal.frontend.grpc.transport.carrier import CallResources
from shoal.frontend.grpc.transport.connection import TURN_S, BeginCall, GrpcConnection
from shoal.frontend.grpc.transport.eviction import choose_evicted
from shoal.frontend.sockets.backlog import TOO_MANY_CONNECTIONS
from shoal.ipc.reports.models import Refusal

_TICK_S: Final = 0.25
_STOPPING_TICK_S: Final = 0.02
# An eighth of the limit is kept free, by closing connections that have been silent for 0.5 s.
_FREE_DIVISOR: Final = 8
_IDLE_S: Final = 0.5
_MAX_EVICTED_PER_TICK: Final = 256
# If a burst fills the port even so, 20 ms of silence is enough. A search visits every connection,
# so it then frees one place in 64 at once.
_IDLE_WHEN_FULL_S: Final = 0.02
_BURST_DIVISOR: Final = 64


class GrpcPort:
    """Makes the protocol of each connection, as `connect`, and keeps track of them all."""

    def __init__(self, resources: CallResources, begin_call: BeginCall, limit: int) -> None:
        self.resources = resources
        self.begin_call = begin_call
        self.stopping = False
        self.connections: dict[GrpcConnection, None] = {}  # The oldest first.
        self.behind: set[GrpcConnection] = set()
        self.on_closed: Callable[[], None] = lambda: None  # Called after a connection has gone.
        self._limit = limit
        self._unchecked: list[GrpcConnection] = []  # What is left of a round of `check_time`.
        self._full_until_s = 0.0  # Until then, a search for room is known to be in vain.
        self._ticking = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def connect(self) -> GrpcConnection:
        return GrpcConnection(self)

    def opened(self, connection: GrpcConnection) -> None:
        if len(self.connections) >= self._limit and not self._make_room():
            self._count_refusal()
            connection.refuse()
            return
        self.connections[connection] = None

    def closed(self, connection: GrpcConnection) -> None:
        self.connections.pop(connection, None)
        self.on_closed()

    async def finish(self, limit_s: float) -> None:
        """Send the clients away, and wait up to `limit_s` for their calls to finish."""
        self.stopping = True
        until_s = monotonic() + limit_s
        while self.connections and monotonic() < until_s:
            self._check_times()
            await asyncio.sleep(_STOPPING_TICK_S)
        self._ticking.cancel()
        for connection in list(self.connections):
            connection.evict("the frontend has stopped (--exit-timeout-secs)")

    def _tick(self) -> None:
        self._ticking = asyncio.get_running_loop().call_later(_TICK_S, self._tick)
        self._check_times()
        self.resources.admission.check_progress(_TICK_S)
        wanted_count = max(self._limit - max(self._limit // _FREE_DIVISOR, 1), 1)
        if len(self.connections) > wanted_count:
            self._evict(max(wanted_count, len(self.connections) - _MAX_EVICTED_PER_TICK), _IDLE_S)

    def _check_times(self) -> None:
        """Begin a round of checks, unless the last is still going on."""
        if not self._unchecked:
            self._unchecked = list(self.connections)
            self._check_some()

    def _check_some(self) -> None:
        ends_s = monotonic() + TURN_S
        try:
            while self._unchecked and (now_s := monotonic()) < ends_s:
                if (connection := self._unchecked.pop()) in self.connections:
                    connection.check_time(now_s)
        finally:  # Even after an error, or no round would ever begin again.
            if self._unchecked:
                asyncio.get_running_loop().call_soon(self._check_some)

    def _make_room(self) -> bool:
        if monotonic() >= self._full_until_s:
            self._evict(self._limit - 1 - self._limit // _BURST_DIVISOR, _IDLE_WHEN_FULL_S)
            if len(self.connections) >= self._limit:
                self._full_until_s = monotonic() + _IDLE_WHEN_FULL_S
        return len(self.connections) < self._limit

    def _evict(self, wanted_count: int, idle_s: float) -> None:
        idle, busy = choose_evicted(self.connections, wanted_count, monotonic() - idle_s)
        for connection in (*idle, *busy):
            del self.connections[connection]
            connection.evict(TOO_MANY_CONNECTIONS)
        for _ in busy:
            self._count_refusal()

    def _count_refusal(self) -> None:
        self.resources.link.count_refusal(Refusal.CONNECTIONS)
