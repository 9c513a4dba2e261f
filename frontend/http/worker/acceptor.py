"""Accepts this frontend's share of the new connections."""

import asyncio
import logging
import os
import socket
from collections.abc import Sized
from contextlib import suppress
from time import monotonic_ns
from typing import Final

from shoal.frontend.http.worker.connection_counts import CountSlot
from shoal.frontend.security.tls import ProtocolFactory
from shoal.frontend.sockets.listeners import BACKLOG

logger = logging.getLogger(__name__)

# How long to stop accepting after running out of descriptors or memory.
_RETRY_DELAY_S: Final = 1.0


class Acceptor:
    """Accepts from the listening sockets, unless another frontend has fewer connections."""

    def __init__(self, slot: CountSlot, connections: Sized) -> None:
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[socket.socket, ProtocolFactory] = {}
        self._servers: list[asyncio.Server] = []
        self._slot = slot
        self._connections = connections
        self._starting: set[asyncio.Task[None]] = set()

    async def listen(self, listener: socket.socket, factory: ProtocolFactory) -> None:
        # With only one frontend there is nothing to balance, and the event loop's own server
        # accepts a fifth faster.
        if self._slot.alone:
            server = await self._loop.create_server(factory, sock=listener, backlog=BACKLOG)
            self._servers.append(server)
            return
        listener.setblocking(False)
        self._listeners[listener] = factory
        self._watch(listener)
        self.recount()

    def adopt(self, sock: socket.socket, factory: ProtocolFactory) -> None:
        """Serve a connection that was accepted by this process or by an earlier one."""
        task = self._loop.create_task(self._start(sock, factory))
        self._starting.add(task)
        task.add_done_callback(self._started)
        self.recount()

    def recount(self) -> None:
        """Publish this frontend's number of connections. Call it whenever that changes."""
        if self._listeners:
            self._slot.set_open(len(self._connections) + len(self._starting))

    async def close(self) -> None:
        """Stop accepting. Return once every accepted connection has been given its protocol."""
        self._slot.vacate()
        for server in self._servers:
            server.close()
        while self._listeners:
            listener, _ = self._listeners.popitem()
            self._loop.remove_reader(listener.fileno())
            listener.close()
        # The loop's own server needs one turn to set up what it has accepted.
        await asyncio.gather(asyncio.sleep(0), *self._starting)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        if self._slot.should_wait(monotonic_ns()):
            # Let the other frontend have this core. The listener stays readable, so the loop calls
            # this again in its next turn.
            os.sched_yield()
            return
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):  # Another frontend took it, or its client left.
            return
        except OSError as error:
            logger.error("cannot accept a connection: %s", error.strerror)
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(_RETRY_DELAY_S, self._watch, listener)
            return
        self._slot.note_accepted()
        self.adopt(sock, self._listeners[listener])

    async def _start(self, sock: socket.socket, factory: ProtocolFactory) -> None:
        with suppress(OSError):  # The client has already left.
            await self._loop.connect_accepted_socket(factory, sock)

    def _started(self, task: asyncio.Task[None]) -> None:
        self._starting.remove(task)
        self.recount()
