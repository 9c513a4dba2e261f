"""Sets up a process's logging, decides which records are written, and adds their context."""

import logging
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Final, get_args

from shoal.config.server.settings import LogFormat, Settings
from shoal.errors import quote
from shoal.log.records import NO_SUBJECT, Fields, LogEntry, Subject, encode
from shoal.log.settings import LogChange, LogSettings
from shoal.log.sink import Sink, is_journal

SUBJECT: Final = "shoal_subject"  # A key for a logger's `extra`, whose value is a `Subject`.
# Begins a verbose log record that ends with a model's name. `shoal check --load` reads these
# records to learn which other models it must load first.
MISSING_CALLEE: Final = "asked for a model that is not available: "
AUDIT_PREFIX: Final = "audit: "  # Begins the message of every audit record.

_FORMATS: Final[tuple[LogFormat, ...]] = get_args(LogFormat)
# The positions of the switches in `_ProcessLogHandler._state`.
_VERBOSE, _INFO, _WARNING, _ERROR, _FORMAT = range(5)


class _ProcessLogHandler(logging.Handler):
    """The one handler of a process. `role` names the kind of process in every record."""

    def __init__(self, flags: LogSettings, role: str, sink: Sink) -> None:
        super().__init__()
        self.role = role
        self.sink = sink
        self.subject: Callable[[], Subject] = lambda: NO_SUBJECT
        self.flags = flags
        self._change: LogChange | None = None
        # The switches are in memory that forks share. That is how Gunicorn's arbiter, which has no
        # connection to the scheduler, learns of a change from its frontends.
        self._state = mmap.mmap(-1, _FORMAT + 1)
        self._lost_records = 0
        self.change(LogChange())

    @property
    def form(self) -> LogFormat:
        return _FORMATS[self._state[_FORMAT]]

    def change(self, change: LogChange) -> None:
        if change != self._change:
            self._change, now = change, self.flags.changed(change)
            switches = (now.log_verbose_level > 0, now.log_info, now.log_warning, now.log_error)
            self._state[:] = bytes((*switches, _FORMATS.index(now.log_format)))
            level = logging.DEBUG if now.log_verbose_level else logging.INFO
            logging.getLogger("shoal").setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelno
        # The sum is the position of the level's switch, from `_VERBOSE` to `_ERROR`.
        switch = (level >= logging.INFO) + (level >= logging.WARNING) + (level >= logging.ERROR)
        # Gunicorn's ordinary events are shown only in the verbose log.
        detail = switch == _INFO and record.name.startswith("gunicorn")
        if not self._state[_VERBOSE if detail else switch]:
            return
        try:
            message = self.format(record)
        except Exception as error:
            message = f"cannot format {quote(record.msg)}: {error!r}"
        subject: Subject = getattr(record, SUBJECT, None) or self.subject()
        self.write(
            LogEntry(record.created, level, os.getpid(), self.role, message, subject.fields())
        )

    def write(self, record: LogEntry) -> None:
        if self._lost_records:
            lost = self._lost_records
            text = f"{lost} log record(s) were lost: the log's destination did not take them"
            if self._put(LogEntry(record.created_s, logging.WARNING, os.getpid(), self.role, text)):
                self._lost_records = 0
        if self._lost_records or not self._put(record):
            self._lost_records += 1

    def _put(self, record: LogEntry) -> bool:
        sink = self.sink
        return all(map(sink.write, encode(record, self.form, sink.is_journal, sink.limit_bytes)))


_log: _ProcessLogHandler | None = None


def start_logging(settings: Settings, role: str, descriptor: int | None = None) -> None:
    """Send this process's logs where the settings say.

    A worker passes the `descriptor` that it inherited from the scheduler. Its root logger and its
    exception hooks are then left alone, because they belong to the model's code.
    """
    global _log
    path = settings.log_file and os.path.abspath(settings.log_file)  # noqa: PTH100
    sink = Sink.at(path) if path and descriptor is None else Sink(descriptor or 2, path)
    if _log is not None:
        _log.sink.close()
    _log = _ProcessLogHandler(LogSettings.of(settings), role, sink)
    for name in ("shoal", "gunicorn.error", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers = [_log]
        logger.propagate = False
    logging.getLogger("gunicorn.error").setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    if descriptor is None:
        logging.getLogger().handlers = [_log]
        sys.excepthook = _log_uncaught
        threading.excepthook = lambda it: _log_uncaught(it.exc_type, it.exc_value, it.exc_traceback)
        sys.unraisablehook = lambda it: _log_uncaught(it.exc_type, it.exc_value, it.exc_traceback)


def change_logging(change: LogChange) -> None:
    """Apply `change`, which holds every difference from the flags and replaces earlier ones."""
    if _log is not None:
        _log.change(change)


def set_subject(subject: Callable[[], Subject]) -> None:
    """Set the function that says what this process is working on. It runs only when logging."""
    if _log is not None:
        _log.subject = subject


def log_descriptor() -> int:
    """The descriptor of the log's destination, for a child process to inherit."""
    assert _log is not None
    return _log.sink.descriptor


def wants_only_records() -> bool:
    """Whether a plain line would be out of place, because a program reads the server's output."""
    return _log is not None and (_log.form == "json" or _log.sink.is_journal)


def report_fatal(message: str) -> None:
    """Report the error that ends a command, on standard error and in a log that programs read."""
    if _log is not None and wants_only_records():
        write(logging.ERROR, message, {})
        if not _log.flags.log_file:
            return
    priority = "<3>" if is_journal(2) else ""
    for line in f"shoal: {message}".split("\n"):
        print(priority + line, file=sys.stderr)


def write(level: int, message: str, fields: Fields, pid: int = 0, role: str = "") -> None:
    """Log a record even if its level is off. `pid` and `role` attribute it to another process."""
    if _log is not None:
        fields = {**_log.subject().fields(), **fields}
        _log.write(
            LogEntry(time.time(), level, pid or os.getpid(), role or _log.role, message, fields)
        )


def audit(action: str, client: str, outcome: str, fields: Fields | None = None) -> None:
    """Record a call that changes the server, or tried to. No setting or flag turns this off.

    `client` is a client's address, or else `command:PID`, `worker:PID` or `signal`. `outcome` is a
    word such as `done`, or `refused: ` or `failed: ` and the reason.
    """
    write(logging.INFO, f"{AUDIT_PREFIX}{action}: {outcome}", {"client": client, **(fields or {})})


def _log_uncaught(
    kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None
) -> None:
    if kind is not SystemExit:
        logging.getLogger("shoal").error("an exception was not caught", exc_info=error)
