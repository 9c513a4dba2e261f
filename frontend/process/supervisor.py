"""Replaces a stalled Gunicorn arbiter under `shoal frontend`, where there is no systemd to do it.

The command's own process stays behind as the arbiter's parent. It passes signals on, holds the
ports open during a replacement, and exits when the arbiter does.
"""

import logging
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Final

from shoal.linux.stalls import CHECK_INTERVAL_S, KILL_DELAY_S, RunningClock, StallDetector
from shoal.linux.syscalls import pidfd_open

logger = logging.getLogger(__name__)

_STOPS: Final = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
_FORWARDED: Final = _STOPS | {  # Every signal that Gunicorn handles.
    *(signal.SIGHUP, signal.SIGTTIN, signal.SIGTTOU),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH),
}


class Supervisor:
    """Runs the arbiter in a child process, and starts another if it stalls."""

    def __init__(self, listeners: Collection[socket.socket]) -> None:
        self._listeners = listeners
        self._arbiter = 0
        self._stopping = False

    def fork_arbiter(self) -> Callable[[], None]:
        """Fork, and return in the child with the function that sends its heartbeat.

        The parent never returns. It supervises the child, and exits with the child's status.
        """
        heartbeats, pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        handlers = {number: signal.getsignal(number) for number in _FORWARDED}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        while not self._stopping:
            self._arbiter = os.fork()
            # In the supervisor's process group, the arbiter would get a terminal's Ctrl-C twice.
            os.setpgid(self._arbiter, 0)
            for number, handler in handlers.items():
                signal.signal(number, self._forward if self._arbiter else handler)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if not self._arbiter:
                os.close(heartbeats)
                return partial(_send_heartbeat, pipe)
            if (stall := self._watch(heartbeats)) is not None:
                self._end_stalled(stall)
            signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
            status = os.waitstatus_to_exitcode(os.waitpid(self._arbiter, 0)[1])
            if stall is None:
                # Report a signal as a shell does.
                sys.exit(status if status >= 0 else 128 - status)
        sys.exit(1)

    def _forward(self, number: int, frame: object) -> None:
        if number in _STOPS:
            self._stopping = True
            # Otherwise the ports would stay open until the last reply.
            for listener in self._listeners:
                listener.close()
        os.kill(self._arbiter, number)

    def _watch(self, heartbeats: int) -> str | None:
        """Wait until the arbiter exits or stalls. Return a description of the stall, or None."""
        clock, detector = RunningClock(), StallDetector(self._arbiter, 0)
        with os.fdopen(pidfd_open(self._arbiter), "rb", buffering=0) as exited:
            while not select.select([exited], [], [], CHECK_INTERVAL_S)[0]:
                if stall := detector.check_pipe(heartbeats, clock.elapsed_s()):
                    return stall
        return None

    def _end_stalled(self, stall: str) -> None:
        logger.error("Gunicorn's arbiter %s; replacing it and its frontends", stall)
        os.killpg(self._arbiter, signal.SIGTERM)
        time.sleep(KILL_DELAY_S)
        os.killpg(self._arbiter, signal.SIGKILL)


def _send_heartbeat(pipe: int) -> None:
    try:
        os.write(pipe, b"\0")
    except BlockingIOError:  # The pipe is full, because the supervisor itself is stalled.
        pass
    except BrokenPipeError:  # The supervisor was killed, so the whole command should stop.
        os.kill(os.getpid(), signal.SIGTERM)
