"""Keeps a repeated traceback, or a talkative model, from flooding the log.

Each kind of record has an allowance that refills with time. What is over it is counted, and a
moment later one record says how many were left out, and quotes the last.
"""

import atexit
import logging
import os
import threading
import time
import traceback
from collections.abc import Hashable
from contextlib import suppress
from typing import Final

from msgspec import Struct

from shoal.log import logs
from shoal.log.records import MAX_MESSAGE_CHARACTERS

logger = logging.getLogger(__name__)

BURST_LINES: Final = 1000
LINES_A_SECOND: Final = 100
CHARACTERS_A_LINE: Final = 256  # A longer line counts as several.
BURST_TRACEBACKS: Final = 5
TRACEBACKS_A_SECOND: Final = 1 / 60
REPORT_DELAY_S: Final = 1.0

_MAX_KINDS: Final = 64  # Any further ones share an allowance.
_MAX_QUOTED_CHARACTERS: Final = 1000


class Allowance:
    """A token bucket."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst = burst
        self._per_second = per_second
        self._left, self._counted_s = float(burst), 0.0

    def take(self, cost: int, now_s: float) -> bool:
        """A cost may overdraw it, so that no record is too large ever to pass."""
        earned = (now_s - self._counted_s) * self._per_second
        self._left, self._counted_s = min(self._left + earned, self._burst), now_s
        if self._left < 1:
            return False
        self._left -= cost
        return True

    def is_full(self, now_s: float) -> bool:
        return self._left + (now_s - self._counted_s) * self._per_second >= self._burst


class _LeftOut(Struct):
    level: int
    obeys_switches: bool  # Such as --log-info. What a model prints does not.
    count: int = 0
    last: str = ""


class FloodLimit:
    """`notice` completes "N ...", in the record that reports what was left out."""

    def __init__(self, burst: int, per_second: float, notice: str) -> None:
        self._rule = burst, per_second
        self._notice = notice
        self._allowances: dict[Hashable, Allowance] = {}
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.report)

    def _reset(self) -> None:
        """A fork has no timer, and its parent reports what was left out before it."""
        self._lock = threading.RLock()  # A signal handler or a finalizer may print.
        self._left_out: dict[Hashable, _LeftOut] = {}
        self._report_is_due = False

    def admits(
        self,
        kind: Hashable,
        level: int,
        text: str,
        count: int = 1,
        cost: int = 1,
        obeys_switches: bool = True,
    ) -> bool:
        now_s = time.monotonic()
        with self._lock:
            if kind not in self._allowances:
                kind = self._add(kind, now_s)
            if self._allowances[kind].take(cost, now_s):
                return True
            left_out = self._left_out.setdefault(kind, _LeftOut(level, obeys_switches))
            left_out.count += count
            left_out.last = text[-_MAX_QUOTED_CHARACTERS:]
            if not self._report_is_due:
                timer = threading.Timer(REPORT_DELAY_S, self.report)
                timer.daemon = True
                with suppress(RuntimeError):  # No thread can be started. The next record tries.
                    timer.start()
                    self._report_is_due = True
        return False

    def report(self) -> None:
        with self._lock:
            all_left_out, self._left_out = self._left_out, {}
            self._report_is_due = False
        for one in all_left_out.values():
            text = f"[{one.count} {self._notice}] The last: {one.last}"
            if one.obeys_switches:
                logger.log(one.level, "%s", text)
            else:
                logs.write(one.level, text, {})

    def _add(self, kind: Hashable, now_s: float) -> Hashable:
        """Returns the kind under which it is to be counted."""
        if len(self._allowances) >= _MAX_KINDS:
            known = self._allowances.items()
            self._allowances = {key: one for key, one in known if not one.is_full(now_s)}
        if len(self._allowances) >= _MAX_KINDS:
            kind = None
        self._allowances.setdefault(kind, Allowance(*self._rule))
        return kind


_lines: Final = FloodLimit(BURST_LINES, LINES_A_SECOND, "lines left out: the model writes too many")
_tracebacks: Final = FloodLimit(
    BURST_TRACEBACKS, TRACEBACKS_A_SECOND, "tracebacks left out: they repeat an earlier one"
)


def admits_lines(source: str, level: int, text: str, obeys_switches: bool = True) -> bool:
    """Each source and level has its own allowance, so that chatter hides no error."""
    count = text.count("\n") + 1
    characters = min(len(text), MAX_MESSAGE_CHARACTERS)
    cost = min(count, BURST_LINES) + characters // CHARACTERS_A_LINE
    return _lines.admits((source, level), level, text, count, cost, obeys_switches)


def report_left_out() -> None:
    """At once, for a process that is about to be killed."""
    _lines.report()


def limit_floods(of_lines: bool = False) -> None:
    """Call after `start_logging`. Tracebacks are limited, and in a worker all other records too."""
    for handler in logging.getLogger("shoal").handlers:
        handler.addFilter(_admits_any_record if of_lines else _admits_traceback)


def _admits_any_record(record: logging.LogRecord) -> bool:
    if record.exc_info:
        return _admits_traceback(record)
    return record.name == __name__ or admits_lines(record.name, record.levelno, _text(record))


def _admits_traceback(record: logging.LogRecord) -> bool:
    """Two are the same if their types and lines are. The message often has a client's data."""
    error = record.exc_info[1] if record.exc_info else None
    if error is None:
        return True
    frames = traceback.walk_tb(error.__traceback__)
    kind = hash((type(error), *((frame.f_code.co_filename, line) for frame, line in frames)))
    text = traceback.format_exception_only(error)[-1].rstrip()[:_MAX_QUOTED_CHARACTERS]
    return _tracebacks.admits(kind, record.levelno, text)


def _text(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception:  # The handler will say what is wrong with it.
        return ""
