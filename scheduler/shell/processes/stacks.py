"""Copies the Python stack of a worker that has crashed, hung or slowed down into the log.

Each worker has a socket for this, because it may write its stack from a signal handler, which can
use a descriptor but not a logger. To get the stack of a worker that is to keep running, the
scheduler sends one byte the other way.
"""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from shoal.log.logs import SUBJECT
from shoal.log.records import Subject
from shoal.scheduler.core.events import Peer
from shoal.scheduler.shell.reactor import Reactor

logger = logging.getLogger(__name__)

_GATHER_S: Final = 0.05  # A stack arrives a few bytes at a time, so wait this long before reading.
_ANSWER_S: Final = 1.5  # How long a worker has to answer a request before it is sent a signal.


class StackLogger:
    """The scheduler's end of every worker's socket for stacks."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._sockets: dict[Peer, socket.socket] = {}
        self._awaited: set[Peer] = set()

    def open(self, peer: Peer, label: str, subject: Subject) -> socket.socket:
        """Return the worker's end of a socket that is copied to the log until it is closed."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._sockets[peer] = ours
        reactor = self._reactor

        def on_readable() -> None:
            reactor.unwatch(ours.fileno())
            reactor.call_later(_GATHER_S, copy)

        def copy() -> None:
            self._awaited.discard(peer)
            text = ""
            with suppress(ConnectionResetError):  # The worker exited with a request unread.
                text = ours.recv(1 << 16).decode(errors="replace")
            if text:
                stack = text.rstrip()
                logger.error("the stack of worker %s:\n%s", label, stack, extra={SUBJECT: subject})
                reactor.watch(ours.fileno(), on_readable)
            else:
                self._sockets.pop(peer).close()

        reactor.watch(ours.fileno(), on_readable)
        return theirs

    def request(self, peer: Peer, send_signal: Callable[[], None]) -> None:
        """Ask a worker for its stack, and call `send_signal` if it does not answer.

        Dumping the stack from a signal handler is unsafe while Python code runs. But a worker that
        does not answer is stuck in native code that holds the GIL, and then it is safe.
        """

        def signal_if_unanswered() -> None:
            if peer in self._awaited:
                self._awaited.remove(peer)
                send_signal()

        with suppress(KeyError, OSError):  # The worker has just exited.
            self._sockets[peer].send(b"?")
            self._awaited.add(peer)
            self._reactor.call_later(_ANSWER_S, signal_if_unanswered)
