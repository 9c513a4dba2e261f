"""Writes the log to its destination. If that is stuck or full, records are lost and work goes on.

There is no queue and no thread, so a written record survives a crash and forking needs no care.
"""

import os
import select
import socket
import stat
import time
from contextlib import suppress
from typing import Final

from shoal.errors import ShoalError

MAX_WAIT_S: Final = 0.25  # The longest single wait for a slow reader to catch up.
# The share of a process's time that such waits may take in the long run.
WAITING_SHARE: Final = 0.02

_MAX_WRITE_BYTES: Final = 32 << 10  # A Unix socket takes this much in one piece.
_WRITING: Final = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY


def is_journal(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


class Sink:
    """The file, pipe, terminal or socket that the log is written to."""

    def __init__(self, descriptor: int, path: str = "") -> None:
        """Duplicate `descriptor`. If log rotation moves the file at `path`, a new one is made."""
        status = os.fstat(descriptor)
        self._identity = (status.st_dev, status.st_ino)
        self._is_file = stat.S_ISREG(status.st_mode)
        self._path = path if self._is_file else ""
        self._socket = None
        self._wait_budget_s, self._waited_at_s = MAX_WAIT_S, 0.0
        self._is_mid_line = False  # Whether the last write stopped in the middle of a line.
        self.is_journal = is_journal(descriptor)
        self.limit_bytes = _MAX_WRITE_BYTES  # Writes up to this size do not interleave.
        self.descriptor = os.dup(descriptor)
        if stat.S_ISSOCK(status.st_mode):
            self._socket = socket.socket(fileno=self.descriptor)
        elif not self._is_file:
            self.limit_bytes = select.PIPE_BUF
            # Open it again, because setting O_NONBLOCK on the original would affect every process
            # that shares it.
            with suppress(OSError):
                self._replace(os.open(f"/proc/self/fd/{descriptor}", _WRITING))

    @classmethod
    def at(cls, path: str) -> "Sink":
        try:
            descriptor = os.open(path, _WRITING | os.O_CREAT, 0o666)
        except OSError as error:
            raise ShoalError(f"cannot open {path}: {error.strerror}") from error
        try:
            return cls(descriptor, path)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        if self._socket is None:
            os.close(self.descriptor)
        else:
            self._socket.close()

    def write(self, data: bytes) -> bool:
        """Return whether all of `data` was written."""
        if self._path:
            self._follow_rotation()
        if self._is_mid_line:
            data = b"\n" + data
        with suppress(OSError):
            while self._is_file or self._wait_for_room():
                with suppress(BlockingIOError):  # Another process took the room.
                    data = self._write_some(data)
                    if not data:
                        return True
                    continue
                if not self._spend_wait_budget(0.001):
                    break
        return False

    def _write_some(self, data: bytes) -> bytes:
        if self._socket is None:
            written = os.write(self.descriptor, data)
        else:
            written = self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        self._is_mid_line = not data.endswith(b"\n", 0, written)
        return data[written:]

    def _wait_for_room(self) -> bool:
        poll = select.poll()
        poll.register(self.descriptor, select.POLLOUT)
        if poll.poll(0):
            return True
        started_s = time.monotonic()
        limit_ms = int(self._spend_wait_budget(0) * 1000)
        ready = bool(limit_ms and poll.poll(limit_ms))
        self._spend_wait_budget(time.monotonic() - started_s)
        return ready

    def _spend_wait_budget(self, waited_s: float) -> float:
        """Charge a wait to the budget. Return how much longer this process may wait."""
        now_s = time.monotonic()
        earned_s = (now_s - self._waited_at_s) * WAITING_SHARE
        self._wait_budget_s = min(self._wait_budget_s + earned_s, MAX_WAIT_S) - waited_s
        self._waited_at_s = now_s
        return max(self._wait_budget_s, 0)

    def _follow_rotation(self) -> None:
        with suppress(OSError):  # If no new file can be opened, keep writing to the old one.
            with suppress(FileNotFoundError):
                status = os.stat(self._path)  # noqa: PTH116
                # /dev/stderr is a pipe in a worker, even where it is a file in the scheduler.
                moved = (status.st_dev, status.st_ino) != self._identity
                if not (moved and stat.S_ISREG(status.st_mode)):
                    return
            self._replace(os.open(self._path, _WRITING | os.O_CREAT, 0o666))
            status = os.fstat(self.descriptor)
            self._identity = (status.st_dev, status.st_ino)

    def _replace(self, descriptor: int) -> None:
        os.dup2(descriptor, self.descriptor, inheritable=False)
        os.close(descriptor)
