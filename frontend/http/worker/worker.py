"""The Gunicorn worker: keeps the deadlines of its connections, and stops gracefully."""

import asyncio
import os
import signal
from contextlib import suppress
from functools import partial
from typing import Final

import uvloop
from gunicorn.workers.base import Worker

from shoal.errors import Code, ShoalError
from shoal.frontend.http.app import Application
from shoal.frontend.http.worker.acceptor import Acceptor
from shoal.frontend.http.worker.connection import STOP_GRACE_S, Connection
from shoal.frontend.http.worker.logged_connection import LoggedConnection
from shoal.frontend.http.worker.room import TOO_MANY, make_room
from shoal.frontend.http.worker.tally import Seat
from shoal.frontend.sockets.handover import Handover
from shoal.ipc.reports.models import Refusal

_TICK_S: Final = 0.5
_STOPPING_TICK_S: Final = 0.02
_TLS_GRACE_S: Final = 1.0  # Such a connection cannot be handed over, and may be in its handshake.


class TunedWorker(Worker):  # type: ignore[misc]
    seat: Seat  # The arbiter sets it before the fork.

    def run(self) -> None:
        uvloop.run(self._serve())

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        stop = asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        host = _Host(self.wsgi, self.seat)
        await host.app.start()
        kind = LoggedConnection if host.app.settings.access_log else Connection
        for one in self.sockets:
            factory = host.app.protocol_for(one.sock, lambda: kind(host))
            await host.acceptor.listen(one.sock, factory)
        handover: Handover | None = self.app.handover
        for sock in handover.adopt() if handover else ():
            host.acceptor.adopt(sock, host.app.protocol_for(sock, lambda: kind(host)))
        while self.alive and not stop.is_set() and self.ppid == os.getppid():
            self.notify()
            host.tick(_TICK_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _TICK_S)
        beating = loop.create_task(self._keep_beating())
        await host.acceptor.close()
        grpc_stopped = host.app.grpc.stop() if host.app.grpc else None
        await host.finish(self.cfg.graceful_timeout, handover)
        if handover:
            handover.flush()
        if grpc_stopped:
            await grpc_stopped
        beating.cancel()

    async def _keep_beating(self) -> None:
        """Or the arbiter would take a frontend that waits for its last replies for stalled."""
        while True:
            self.notify()
            await asyncio.sleep(_TICK_S)


class _Host:
    def __init__(self, app: Application, seat: Seat) -> None:
        self.app = app
        self.stopping = False
        self.clock_s = asyncio.get_running_loop().time()
        self._connections: dict[Connection, None] = {}  # Oldest first.
        self.acceptor = Acceptor(seat, self._connections)
        self._max_connections = app.settings.http_max_connections

    def opened(self, connection: Connection) -> None:
        refused = partial(self.app.link.count_refusal, Refusal.CONNECTIONS)
        while len(self._connections) >= self._max_connections:
            if not make_room(self._connections, self.clock_s, refused):
                refused()
                connection.refuse(ShoalError(TOO_MANY, Code.UNAVAILABLE))
                break
        self._connections[connection] = None

    def closed(self, connection: Connection) -> None:
        self._connections.pop(connection, None)
        self.acceptor.recount()

    def tick(self, period_s: float) -> None:
        now_s = asyncio.get_running_loop().time()
        self.clock_s = now_s + period_s  # Ahead, so that no deadline comes early.
        for connection in list(self._connections):
            connection.check_deadline(now_s)

    async def finish(self, limit_s: float, handover: Handover | None = None) -> None:
        """Answer what has been accepted, and close each connection after its last reply."""
        loop = asyncio.get_running_loop()
        self.stopping = True
        started_s = loop.time()
        grace_s = _TLS_GRACE_S if handover and self.app.settings.uses_tls() else STOP_GRACE_S
        while self._connections and loop.time() < started_s + limit_s:
            await asyncio.sleep(_STOPPING_TICK_S)
            self.tick(_STOPPING_TICK_S)
            if loop.time() > started_s + grace_s:
                idle = [connection for connection in self._connections if connection.idle]
                if handover:
                    handover.leave([one.transport for one in idle if one.reusable])
                for connection in idle:
                    connection.transport.close()
