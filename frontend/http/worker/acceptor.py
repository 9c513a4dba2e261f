"""Takes this frontend's share of the new connections."""

import asyncio
import logging
import os
import socket
from collections.abc import Sized
from contextlib import suppress
from time import monotonic_ns
from typing import Final

from shoal.frontend.http.worker.tally import Seat
from shoal.frontend.security.tls import ProtocolFactory
from shoal.frontend.sockets.listeners import BACKLOG

logger = logging.getLogger(__name__)

_REST_S: Final = 1.0  # After running out of descriptors or memory.


class Acceptor:
    def __init__(self, seat: Seat, connections: Sized) -> None:
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[socket.socket, ProtocolFactory] = {}
        self._servers: list[asyncio.Server] = []
        self._seat = seat
        self._connections = connections
        self._starting: set[asyncio.Task[None]] = set()

    async def listen(self, listener: socket.socket, factory: ProtocolFactory) -> None:
        if self._seat.alone:  # The loop's own server cannot give way, but is a fifth quicker.
            server = await self._loop.create_server(factory, sock=listener, backlog=BACKLOG)
            self._servers.append(server)
            return
        listener.setblocking(False)
        self._listeners[listener] = factory
        self._watch(listener)
        self.recount()

    def adopt(self, sock: socket.socket, factory: ProtocolFactory) -> None:
        """Serve a connection that has been accepted, here or elsewhere."""
        task = self._loop.create_task(self._start(sock, factory))
        self._starting.add(task)
        task.add_done_callback(self._started)
        self.recount()

    def recount(self) -> None:
        """Call it when a connection has closed."""
        if self._listeners:
            self._seat.count(len(self._connections) + len(self._starting))

    async def close(self) -> None:
        """Returns when every connection that was accepted has been announced."""
        self._seat.vacate()
        for server in self._servers:
            server.close()
        while self._listeners:
            listener, _ = self._listeners.popitem()
            self._loop.remove_reader(listener.fileno())
            listener.close()
        await asyncio.gather(asyncio.sleep(0), *self._starting)  # A server needs one turn.

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        if self._seat.gives_way(monotonic_ns()):
            os.sched_yield()  # The other may need this core. The loop asks again in its next turn.
            return
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):  # Another has it, or its client has gone.
            return
        except OSError as error:
            logger.error("cannot accept a connection: %s", error.strerror)
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(_REST_S, self._watch, listener)
            return
        self._seat.note_accepted()
        self.adopt(sock, self._listeners[listener])

    async def _start(self, sock: socket.socket, factory: ProtocolFactory) -> None:
        with suppress(OSError):  # Its client has gone.
            await self._loop.connect_accepted_socket(factory, sock)

    def _started(self, task: asyncio.Task[None]) -> None:
        self._starting.remove(task)
        self.recount()
