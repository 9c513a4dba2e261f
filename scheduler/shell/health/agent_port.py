"""Serves HAProxy's agent check: each connection gets one line with the state and the weight."""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from shoal.config.server.settings import Settings
from shoal.linux.ports import listen
from shoal.scheduler.shell.reactor import Reactor

logger = logging.getLogger(__name__)

# At most this many connections are accepted at a time, followed by a pause, so that a flood of them
# cannot keep the loop from serving requests.
MAX_CONNECTIONS: Final = 32
_PAUSE_S: Final = 0.02
_BACKLOG: Final = 256
_MAX_READ_BYTES: Final = 4096


def bind_agent_port(settings: Settings) -> socket.socket:
    address = settings.agent_address or settings.http_address
    return listen("agent", address, settings.agent_port, _BACKLOG)


class AgentPort:
    """Answers connections with the line that `reply` returns, and closes them after the pause."""

    def __init__(self, listener: socket.socket, reactor: Reactor, reply: Callable[[], str]) -> None:
        self._listener = listener
        self._reactor = reactor
        self._reply = reply
        self._answered: list[socket.socket] = []
        listener.setblocking(False)
        reactor.watch(listener.fileno(), self._answer)

    def _answer(self) -> None:
        line = self._reply().encode()
        for _ in range(MAX_CONNECTIONS):
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                break
            except OSError as error:
                logger.debug("cannot accept an agent check: %s", error)
                break
            self._answered.append(sock)
            with suppress(OSError):
                sock.setblocking(False)
                sock.send(line)  # This cannot block, since a new socket's buffer is empty.
                sock.shutdown(socket.SHUT_WR)
        self._reactor.unwatch(self._listener.fileno())
        self._reactor.call_later(_PAUSE_S, self._resume)

    def _resume(self) -> None:
        for sock in self._answered:
            with sock, suppress(OSError):
                # Read HAProxy's `agent-send` text first. Closing a socket with unread data resets
                # the connection.
                sock.recv(_MAX_READ_BYTES)
        self._answered.clear()
        self._reactor.watch(self._listener.fileno(), self._answer)
