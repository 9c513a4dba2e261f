"""Reports the scheduler's state to systemd, and feeds systemd's watchdog.

Every notification is sent from the reactor's loop, so a loop that hangs stops feeding the watchdog
and stops extending timeouts. Sending never blocks: what could not be sent is repeated at the next
tick.
"""

import faulthandler
import time
from collections.abc import Callable, Iterable
from typing import Final

from shoal.config.server.settings import Settings
from shoal.linux.systemd import Notifier, extend_timeout_line
from shoal.scheduler.core.condition import Condition
from shoal.scheduler.shell.reactor import Reactor

_PERIOD_S: Final = 0.5
_FEEDS_PER_WATCHDOG_PERIOD: Final = 4
# systemd's timeout is extended by this much again and again while models load, because each load
# has a time limit of its own.
_TIMEOUT_EXTENSION_S: Final = 30
_EXIT_MARGIN_S: Final = 5
_MAX_NAMES: Final = 3
# Keeps a notification within systemd's 4096 bytes, even if every character is escaped.
_MAX_STATUS_CHARACTERS: Final = 300

_READY: Final = "READY=1"
_RELOADING: Final = "RELOADING=1"
_STOPPING: Final = "STOPPING=1"


class SystemdReporter:
    """Tells systemd of each change in phase and status. Without a notifier, it does nothing."""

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
        self._failure: str | None = None
        self._sent_phase = self._sent_status = ""
        if notifier is None:
            return
        if notifier.watchdog_s:
            self._period_s = min(_PERIOD_S, notifier.watchdog_s / _FEEDS_PER_WATCHDOG_PERIOD)
            faulthandler.enable()  # The watchdog's SIGABRT then logs where the loop hung.
        reactor.call_later(0, self._tick)

    def started(self) -> None:
        self._started = True
        self._notify()

    def failed(self, reason: str) -> None:
        self._failure = reason
        self.stopping()

    def reloading(self, under_way: int) -> None:
        self._reloads = under_way
        self._notify()

    def stopping(self) -> None:
        self._stopping = True
        self._notify()

    def _tick(self) -> None:
        self._notify()
        self._reactor.call_later(self._period_s, self._tick)

    def _notify(self) -> None:
        if self._notifier is None:
            return
        phase, status = self._phase(), self._status()[:_MAX_STATUS_CHARACTERS]
        lines = []
        if phase != self._sent_phase:
            lines.append(phase)
            if phase == _RELOADING:
                lines.append(f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            elif phase == _STOPPING:
                lines.append(extend_timeout_line(self._stop_limit_s))
        if status != self._sent_status:
            lines.append(f"STATUS={status}")
        if phase in ("", _RELOADING):
            lines.append(extend_timeout_line(_TIMEOUT_EXTENSION_S))
        if self._notifier.watchdog_s:
            lines.append("WATCHDOG=1")
        if lines and self._notifier.send(*lines):
            self._sent_phase, self._sent_status = phase, status

    def _phase(self) -> str:
        """The notification for the current phase. Empty during start-up, which has none."""
        if self._stopping:
            return _STOPPING
        if not self._started:
            return ""
        # systemd must be told READY=1 once before it is told of a reload.
        return _RELOADING if self._reloads and self._sent_phase else _READY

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
    """Describe the models in one line, such as `2 models ready; loading: a; failed to load: b`."""
    ready = condition.ready
    lists = {
        "loading": condition.loading,
        "failed to load": condition.failed,
        "unavailable": condition.unavailable,
        "quarantined": condition.quarantined,
    }
    parts = [f"{len(ready)} model{'' if len(ready) == 1 else 's'} ready"]
    parts += [f"{label}: {_first_names(names)}" for label, names in lists.items() if names]
    return "; ".join(parts)


def _first_names(names: Iterable[str]) -> str:
    distinct = sorted(set(names))
    more = len(distinct) - _MAX_NAMES
    return ", ".join(distinct[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
