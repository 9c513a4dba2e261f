"""Runs Gunicorn as the scheduler's child, under `shoal serve`."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from shoal.ipc.lifeline import HEARTBEAT_PIPE
from shoal.linux.stalls import CHECK_INTERVAL_S, KILL_DELAY_S, StallDetector
from shoal.linux.syscalls import pidfd_open
from shoal.scheduler.shell.processes.children import Child, ChildProcesses
from shoal.scheduler.shell.reactor import Reactor

logger = logging.getLogger(__name__)

_RESTART_DELAY_S: Final = 0.2
_SIGTERM_INTERVAL_S: Final = 1.0
_MAX_QUICK_EXITS: Final = 5
_QUICK_EXIT_NS: Final = 5 * 10**9


class GunicornChild:
    """Keeps Gunicorn's arbiter running, as the arbiter keeps the frontends running.

    An arbiter that exits or stalls is replaced. The listening sockets stay open meanwhile, so
    clients wait instead of being refused. After several quick exits in a row, `on_failure` is
    called instead.
    """

    def __init__(
        self,
        listeners: dict[str, socket.socket],
        children: ChildProcesses,
        reactor: Reactor,
        on_failure: Callable[[], None],
    ) -> None:
        self._listeners = listeners
        self._children = children
        self._reactor = reactor
        self._on_failure = on_failure
        self._on_stopped: Callable[[], None] | None = None
        self._child: Child | None = None
        self._quick_exits = 0
        self._heartbeats, self._heartbeat_pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def start(self) -> None:
        if self._on_stopped is not None:
            return
        sockets = {name: listener.fileno() for name, listener in self._listeners.items()}
        sockets[HEARTBEAT_PIPE] = self._heartbeat_pipe
        child = None
        try:
            child = self._children.spawn("shoal.frontend", sockets)
            pidfd = pidfd_open(child.process.pid)
        except OSError as error:
            if child is not None:
                self._children.reap(child)
            self._exited(f"could not be started ({error})", lived_ns=0)
            return
        self._child = child
        started_ns = self._reactor.now_ns

        def exited() -> None:
            self._reactor.unwatch(pidfd)
            os.close(pidfd)
            self._child = None
            self._exited(self._children.reap(child), self._reactor.now_ns - started_ns)

        self._reactor.watch(pidfd, exited)
        self._check_for_stall(child, StallDetector(child.process.pid, started_ns / 1e9))

    def stop(self, on_stopped: Callable[[], None]) -> None:
        """Ask Gunicorn to finish its requests and exit. `on_stopped` is called once it has."""
        self._on_stopped = on_stopped
        for listener in self._listeners.values():
            listener.close()
        if self._child is None:
            self._reactor.post(on_stopped)
        else:
            os.kill(self._child.process.pid, signal.SIGTERM)
            self._reactor.call_later(_SIGTERM_INTERVAL_S, self._repeat_sigterm)

    def _check_for_stall(self, child: Child, detector: StallDetector) -> None:
        if child is not self._child:
            return
        if stall := detector.check_pipe(self._heartbeats, self._reactor.now_ns / 1e9):
            logger.error("Gunicorn's arbiter %s; replacing it and its frontends", stall)
            self._signal_group(child, signal.SIGTERM)
            self._reactor.call_later(
                KILL_DELAY_S, lambda: self._signal_group(child, signal.SIGKILL)
            )
        else:
            self._reactor.call_later(
                CHECK_INTERVAL_S, lambda: self._check_for_stall(child, detector)
            )

    def _signal_group(self, child: Child, number: signal.Signals) -> None:
        if child is self._child:  # Once a child is reaped, its pid may belong to another process.
            with suppress(ProcessLookupError):
                os.killpg(child.process.pid, number)

    def _repeat_sigterm(self) -> None:
        """Gunicorn passes SIGTERM on once, and a frontend that was only just forked misses it."""
        if self._child is not None:
            self._signal_group(self._child, signal.SIGTERM)
            self._reactor.call_later(_SIGTERM_INTERVAL_S, self._repeat_sigterm)

    def _exited(self, how: str, lived_ns: int) -> None:
        if self._on_stopped is not None:
            self._on_stopped()
            return
        logger.error("Gunicorn %s", how)
        self._quick_exits = self._quick_exits + 1 if lived_ns < _QUICK_EXIT_NS else 0
        if self._quick_exits >= _MAX_QUICK_EXITS:
            self._on_failure()
        else:
            self._reactor.call_later(_RESTART_DELAY_S, self.start)
