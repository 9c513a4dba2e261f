"""Tells a process that has hung from one that is only busy, or that was frozen with its watcher.

A watched process gives a heartbeat from its main loop. The watcher counts only the time in which it
was running itself, so that pausing a container or a machine does not get a healthy process killed.
"""

import os
import time
from contextlib import suppress
from typing import Final

import psutil

# How long a process may go without a heartbeat if it uses no CPU, and if it does. The second limit
# allows for long work that does not yield, on a machine that is short of CPU.
STALL_LIMIT_S: Final = 8.0
BUSY_LIMIT_S: Final = 60.0
CHECK_INTERVAL_S: Final = 1.0
KILL_DELAY_S: Final = 2.0  # Between SIGTERM and SIGKILL for a stalled process and its children.

_MAX_STEP_S: Final = 1.5  # Watchers look about once a second.
_BUSY_SHARE: Final = 0.1  # The share of a core that counts as computing. Idle threads use less.


class RunningClock:
    """A clock that stops while this process is frozen. Read it at least every `max_step_s`.

    Any longer gap between two readings is taken for a freeze, and counts as `max_step_s`.
    """

    def __init__(self, max_step_s: float = _MAX_STEP_S) -> None:
        self._max_step_s = max_step_s
        self._read_s = time.monotonic()
        self._elapsed_s = 0.0

    def elapsed_s(self) -> float:
        now_s = time.monotonic()
        self._elapsed_s += min(now_s - self._read_s, self._max_step_s)
        self._read_s = now_s
        return self._elapsed_s


class StallDetector:
    """Decides when one process has gone too long without a heartbeat."""

    def __init__(self, pid: int, now_s: float) -> None:
        self._pid = pid
        self._checked_s = self._beat_s = self._active_s = now_s
        self._cpu_s: float | None = None  # Its CPU time at the last check, if it was silent then.

    def check(self, has_beaten: bool, now_s: float) -> str | None:
        """Return why the process must be replaced, or None. Call this about once a second."""
        interval_s, self._checked_s = now_s - self._checked_s, now_s
        if has_beaten:
            self._beat_s = self._active_s = now_s
            self._cpu_s = None
            return None
        if self._is_computing(interval_s):
            self._active_s = now_s
        if now_s - self._active_s >= STALL_LIMIT_S:
            return f"has stood still for {STALL_LIMIT_S:g} s"
        if now_s - self._beat_s >= BUSY_LIMIT_S:
            return f"has been busy with one thing for {BUSY_LIMIT_S:g} s"
        return None

    def check_pipe(self, pipe: int, now_s: float) -> str | None:
        """As `check`, for a process that writes its heartbeats to a non-blocking pipe."""
        has_beaten = False
        with suppress(BlockingIOError):
            has_beaten = bool(os.read(pipe, 1 << 16))
        return self.check(has_beaten, now_s)

    def _is_computing(self, interval_s: float) -> bool:
        """Whether the process has used CPU time since the last check, or is waiting for a core."""
        with suppress(psutil.Error, OSError):
            process = psutil.Process(self._pid)
            times = process.cpu_times()
            earlier_s, self._cpu_s = self._cpu_s, times.user + times.system
            if earlier_s is not None and self._cpu_s - earlier_s > _BUSY_SHARE * interval_s:
                return True
            return bool(process.status() == psutil.STATUS_RUNNING)
        return False
