"""Tells systemd how the scheduler is doing.

Everything is sent from the reactor's own loop, so a loop that stands still stops feeding the
watchdog and stops extending timeouts. Sending never waits: what is not taken is said again.
"""

import faulthandler
import time
from collections.abc import Callable, Iterable
from typing import Final

from shoal.config.server.settings import Settings
from shoal.linux.systemd import Notifier, extension
from shoal.scheduler.core.condition import Condition
from shoal.scheduler.shell.reactor import Reactor

_PERIOD_S: Final = 0.5
_FEEDS_A_WATCHDOG_PERIOD: Final = 4
_EXTENSION_S: Final = 30  # Renewed while models load, for each load has a limit of its own.
_EXIT_MARGIN_S: Final = 5
_MAX_NAMES: Final = 3
_MAX_STATUS_CHARACTERS: Final = 300  # Even if all are escaped, a message is within systemd's 4096.

_READY: Final = "READY=1"
_RELOADING: Final = "RELOADING=1"
_STOPPING: Final = "STOPPING=1"


class Service:
    """Without a notifier, it does nothing."""

    def __init__(
        self,
        notifier: Notifier | None,
        settings: Settings,
        reactor: Reactor,
        condition: Callable[[], Condition],
    ) -> None:
        self._notifier = notifier
        self._reactor = reactor
        self._condition = condition
        self._stop_limit_s = settings.drain_secs + settings.exit_timeout_secs + _EXIT_MARGIN_S
        self._period_s = _PERIOD_S
        self._started = self._stopping = False
        self._reloads = 0
        self._failure = ""
        self._told_phase = self._told_status = ""
        if notifier is None:
            return
        if notifier.watchdog_s:
            self._period_s = min(_PERIOD_S, notifier.watchdog_s / _FEEDS_A_WATCHDOG_PERIOD)
            faulthandler.enable()  # The watchdog's SIGABRT then logs where the loop stood.
        reactor.call_later(0, self._tick)

    def started(self) -> None:
        self._started = True
        self._tell()

    def failed(self, reason: str) -> None:
        self._failure = reason
        self.stopping()

    def reloading(self, under_way: int) -> None:
        self._reloads = under_way
        self._tell()

    def stopping(self) -> None:
        self._stopping = True
        self._tell()

    def _tick(self) -> None:
        self._tell()
        self._reactor.call_later(self._period_s, self._tick)

    def _tell(self) -> None:
        if self._notifier is None:
            return
        phase, status = self._phase(), self._status()[:_MAX_STATUS_CHARACTERS]
        lines = []
        if phase != self._told_phase:
            lines.append(phase)
            if phase == _RELOADING:
                lines.append(f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            elif phase == _STOPPING:
                lines.append(extension(self._stop_limit_s))
        if status != self._told_status:
            lines.append(f"STATUS={status}")
        if phase in ("", _RELOADING):
            lines.append(extension(_EXTENSION_S))
        if self._notifier.watchdog_s:
            lines.append("WATCHDOG=1")
        if lines and self._notifier.send(*lines):
            self._told_phase, self._told_status = phase, status

    def _phase(self) -> str:
        if self._stopping:
            return _STOPPING
        if not self._started:
            return ""
        return _RELOADING if self._reloads and self._told_phase else _READY

    def _status(self) -> str:
        if self._stopping:
            return f"Failed: {self._failure}" if self._failure else "Stopping"
        condition = self._condition()
        if not self._started:
            activity = "Starting"
        elif self._reloads:
            activity = "Reloading"
        else:
            activity = "Draining" if condition.draining else "Serving"
        return f"{activity}: {summary(condition)}"


def summary(condition: Condition) -> str:
    """Such as `2 models ready; loading: a; failed to load: b`."""
    ready = condition.ready
    lists = {
        "loading": condition.loading,
        "failed to load": condition.failed,
        "unavailable": condition.troubled,
        "quarantined": condition.quarantined,
    }
    parts = [f"{len(ready)} model{'' if len(ready) == 1 else 's'} ready"]
    parts += [f"{label}: {_some(names)}" for label, names in lists.items() if names]
    return "; ".join(parts)


def _some(names: Iterable[str]) -> str:
    distinct = sorted(set(names))
    more = len(distinct) - _MAX_NAMES
    return ", ".join(distinct[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
