"""Keeps a repeated traceback, or a model that prints a lot, from flooding the log.

Each kind of record has a token bucket. Records that find their bucket empty are dropped and
counted. A moment later, one record says how many were left out, and quotes the last of them.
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

_MAX_KINDS: Final = 64  # Kinds of record beyond this number share one bucket.
_MAX_QUOTED_CHARACTERS: Final = 1000


class TokenBucket:
    """Allows `burst` tokens at once, and earns them back at the rate `per_second`."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst = burst
        self._per_second = per_second
        self._left, self._counted_s = float(burst), 0.0

    def take(self, cost: int, now_s: float) -> bool:
        """Spend `cost` if any token is left. Going into debt lets even a huge record pass."""
        earned = (now_s - self._counted_s) * self._per_second
        self._left, self._counted_s = min(self._left + earned, self._burst), now_s
        if self._left < 1:
            return False
        self._left -= cost
        return True

    def is_full(self, now_s: float) -> bool:
        return self._left + (now_s - self._counted_s) * self._per_second >= self._burst


class _LeftOut(Struct):
    """The records of one kind that were dropped since the last report."""

    level: int
    # Whether switches such as --log-info can hide the report. They never hide a model's prints.
    obeys_switches: bool
    count: int = 0
    last: str = ""


class FloodLimit:
    """A token bucket for each kind of record, and a timer that reports what was dropped.

    The report reads "[COUNT `notice`]", followed by the last record that was dropped.
    """

    def __init__(self, burst: int, per_second: float, notice: str) -> None:
        self._rule = burst, per_second
        self._notice = notice
        self._buckets: dict[Hashable, TokenBucket] = {}
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.report)

    def _reset(self) -> None:
        """Also runs in a forked child, which inherits no timer and must not repeat reports."""
        # Reentrant, because a signal handler or a finalizer may print while the lock is held.
        self._lock = threading.RLock()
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
        """Whether to log `text`. If not, `count` is added to the next report."""
        now_s = time.monotonic()
        with self._lock:
            if kind not in self._buckets:
                kind = self._add(kind, now_s)
            if self._buckets[kind].take(cost, now_s):
                return True
            left_out = self._left_out.setdefault(kind, _LeftOut(level, obeys_switches))
            left_out.count += count
            left_out.last = text[-_MAX_QUOTED_CHARACTERS:]
            if not self._report_is_due:
                timer = threading.Timer(REPORT_DELAY_S, self.report)
                timer.daemon = True
                # If no thread can start now, the next record tries again.
                with suppress(RuntimeError):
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
        """Make a bucket for a new kind. Return its key, or None for the shared bucket."""
        if len(self._buckets) >= _MAX_KINDS:
            known = self._buckets.items()
            self._buckets = {key: one for key, one in known if not one.is_full(now_s)}
        if len(self._buckets) >= _MAX_KINDS:
            kind = None
        self._buckets.setdefault(kind, TokenBucket(*self._rule))
        return kind


_lines: Final = FloodLimit(BURST_LINES, LINES_A_SECOND, "lines left out: the model writes too many")
_tracebacks: Final = FloodLimit(
    BURST_TRACEBACKS, TRACEBACKS_A_SECOND, "tracebacks left out: they repeat an earlier one"
)


def admits_lines(source: str, level: int, text: str, obeys_switches: bool = True) -> bool:
    """Whether to log these lines.

    Each source and level has its own bucket, so that a flood of prints hides no error.
    """
    count = text.count("\n") + 1
    characters = min(len(text), MAX_MESSAGE_CHARACTERS)
    cost = min(count, BURST_LINES) + characters // CHARACTERS_A_LINE
    return _lines.admits((source, level), level, text, count, cost, obeys_switches)


def report_left_out() -> None:
    """Report dropped lines without waiting for the timer, in a process that is about to die."""
    _lines.report()


def limit_floods(of_lines: bool = False) -> None:
    """Limit repeated tracebacks and, with `of_lines`, all other records. Call after start-up.

    `start_logging` must have installed the handler. Workers pass `of_lines`, as they run models.
    """
    for handler in logging.getLogger("shoal").handlers:
        handler.addFilter(_admits_any_record if of_lines else _admits_traceback)


def _admits_any_record(record: logging.LogRecord) -> bool:
    if record.exc_info:
        return _admits_traceback(record)
    return record.name == __name__ or admits_lines(record.name, record.levelno, _text(record))


def _admits_traceback(record: logging.LogRecord) -> bool:
    """Tracebacks count as repeats if their exception type and source lines are the same.

    The message is not compared, because it often holds a client's data.
    """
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
    except Exception:  # The handler reports records that cannot be formatted.
        return ""
