"""Telling a process that has stalled from one that is busy, or that was frozen with its observer.

A watched process gives a heartbeat from its main loop. Whoever watches it counts only the time in
which the watcher itself was running, so that freezing a container or a machine condemns nobody.
"""

import time
from contextlib import suppress
from typing import Final

import psutil

STALL_LIMIT_S: Final = 8.0  # Without a heartbeat, and without computing.
BUSY_LIMIT_S: Final = 60.0  # Without a heartbeat at all. The costliest body takes 20 s to decode.

_MAX_STEP_S: Final = 1.5  # Watchers look about once a second.
_BUSY_SHARE: Final = 0.1  # Of a core. A library's idle threads use less.


class RunningClock:
    """Seconds for which this process has run. It must be read at least every `max_step_s`.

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
    """Watches one process."""

    def __init__(self, pid: int, now_s: float) -> None:
        self._pid = pid
        self._checked_s = self._beat_s = self._active_s = now_s
        self._cpu_s: float | None = None  # At the last check, if it was silent then.

    def check(self, has_beaten: bool, now_s: float) -> str | None:
        """Why the process must be replaced, if it must. Call it about once a second."""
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

    def _is_computing(self, interval_s: float) -> bool:
        """One that waits for a core counts too."""
        with suppress(psutil.Error, OSError):
            process = psutil.Process(self._pid)
            times = process.cpu_times()
            earlier_s, self._cpu_s = self._cpu_s, times.user + times.system
            if earlier_s is not None and self._cpu_s - earlier_s > _BUSY_SHARE * interval_s:
                return True
            return bool(process.status() == psutil.STATUS_RUNNING)
        return False
