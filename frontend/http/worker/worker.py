"""A frontend's main loop: it serves until it is told to stop, and then stops gracefully."""

import asyncio
import os
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import Final

import uvloop
from gunicorn.workers.base import Worker

from shoal.errors import Code, ShoalError
from shoal.frontend.http.app import Application
from shoal.frontend.http.worker.acceptor import Acceptor
from shoal.frontend.http.worker.connection import STOP_GRACE_S, HttpConnection
from shoal.frontend.http.worker.connection_counts import CountSlot
from shoal.frontend.http.worker.eviction import make_room
from shoal.frontend.http.worker.logged_connection import LoggedConnection
from shoal.frontend.security.tls import ProtocolFactory, with_tls
from shoal.frontend.sockets.backlog import TOO_MANY_CONNECTIONS
from shoal.frontend.sockets.descriptors import connection_limits
from shoal.frontend.sockets.handover import Handover
from shoal.ipc.reports.models import Refusal

_TICK_S: Final = 0.5
_STOPPING_TICK_S: Final = 0.02
# The stop grace is longer with TLS under systemd: a TLS connection cannot be handed over to the
# next frontend, and may be in the middle of its handshake.
_TLS_GRACE_S: Final = 1.0


class FrontendWorker(Worker):  # type: ignore[misc]
    """The Gunicorn worker class. Each instance is one frontend process."""

    # The arbiter sets these before the fork. Each protocol's connections are spread by themselves.
    http_slot: CountSlot
    grpc_slot: CountSlot

    def run(self) -> None:
        uvloop.run(self._serve())

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        stop = asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        app: Application = self.wsgi  # Gunicorn's name for any application that it has loaded.
        handover: Handover | None = self.app.handover
        limits = connection_limits(app.settings)
        server = _HttpServer(app, self.http_slot, limits.http)
        grpc = _GrpcListener(app, self.grpc_slot, limits.grpc) if app.settings.allow_grpc else None
        await app.start()
        for listener in self.sockets:
            if grpc and listener.sock.getsockname()[1] == app.settings.grpc_port:
                await grpc.listen(listener.sock)
            else:
                await server.listen(listener.sock)
        for sock in handover.adopt() if handover else ():
            server.adopt(sock)
        while self.alive and not stop.is_set() and self.ppid == os.getppid():
            self.notify()
            server.tick(_TICK_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _TICK_S)
        heartbeats = loop.create_task(self._send_heartbeats())
        await server.stop_accepting()
        grpc_stopped = loop.create_task(grpc.stop(app.settings.exit_timeout_secs)) if grpc else None
        await server.finish(self.cfg.graceful_timeout, handover)
        if handover:
            handover.flush()
        if grpc_stopped:
            await grpc_stopped
        heartbeats.cancel()

    async def _send_heartbeats(self) -> None:
        """Keep up the heartbeat while stopping, or the arbiter would kill this frontend."""
        while True:
            self.notify()
            await asyncio.sleep(_TICK_S)


class _GrpcListener:
    """Accepts this frontend's share of the gRPC connections, and hands them to `frontend/grpc`."""

    def __init__(self, app: Application, slot: CountSlot, max_connections: int) -> None:
        # Protobuf and the schemas are loaded only if gRPC is on.
        from shoal.frontend.grpc.server import make_grpc_port

        settings, credentials = app.settings, app.credentials
        self._port = make_grpc_port(
            settings, credentials.grpc_access, app.link, app.inference, max_connections
        )
        self._acceptor = Acceptor(slot, self._port.connections)
        self._port.on_closed = self._acceptor.recount
        self._factory: ProtocolFactory = self._port.connect
        if credentials.grpc_tls is not None:
            self._factory = with_tls(self._port.connect, credentials.grpc_tls, settings)

    async def listen(self, listener: socket.socket) -> None:
        await self._acceptor.listen(listener, self._factory)

    async def stop(self, limit_s: float) -> None:
        await self._acceptor.close()
        await self._port.finish(limit_s)


class _HttpServer:
    """Owns a frontend's HTTP connections: their number, their deadlines and their closing."""

    def __init__(self, app: Application, slot: CountSlot, max_connections: int) -> None:
        self.app = app
        self.stopping = False
        self.clock_s = asyncio.get_running_loop().time()
        self._connections: dict[HttpConnection, None] = {}  # Oldest first.
        self._acceptor = Acceptor(slot, self._connections)
        self._max_connections = max_connections

    async def listen(self, listener: socket.socket) -> None:
        await self._acceptor.listen(listener, self._protocol_for(listener))

    def adopt(self, sock: socket.socket) -> None:
        """Serve a connection that a frontend left open before the service restarted."""
        self._acceptor.adopt(sock, self._protocol_for(sock))

    async def stop_accepting(self) -> None:
        await self._acceptor.close()

    def opened(self, connection: HttpConnection) -> None:
        refused = partial(self.app.link.count_refusal, Refusal.CONNECTIONS)
        while len(self._connections) >= self._max_connections:
            if not make_room(self._connections, self.clock_s, refused):
                refused()
                connection.refuse(ShoalError(TOO_MANY_CONNECTIONS, Code.UNAVAILABLE))
                break
        self._connections[connection] = None

    def closed(self, connection: HttpConnection) -> None:
        self._connections.pop(connection, None)
        self._acceptor.recount()

    def tick(self, period_s: float) -> None:
        """Advance the connections' clock and check their deadlines. Call it every `period_s`."""
        now_s = asyncio.get_running_loop().time()
        # The clock runs one tick ahead, so that no timeout fires early.
        self.clock_s = now_s + period_s
        for connection in list(self._connections):
            connection.check_deadline(now_s)

    async def finish(self, limit_s: float, handover: Handover | None = None) -> None:
        """Answer the accepted requests, and close each connection after its last reply."""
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

    def _protocol_for(self, sock: socket.socket) -> ProtocolFactory:
        """Choose what to speak on a socket. The metrics port never uses TLS."""
        app = self.app
        plain = partial(LoggedConnection if app.settings.access_log else HttpConnection, self)
        if app.tls is None or app.is_metrics_port(sock.getsockname()[1]):
            return plain
        return with_tls(plain, app.tls, app.settings)
