"""Turns what a model prints from Python into log records.

The worker makes these records itself, because only it knows which requests are running. Output that
is not a whole, plain line, such as a progress bar, goes to the real descriptor instead, and the
scheduler logs it from there.
"""

import io
import logging
import sys
import threading
from typing import Final

from shoal.log import logs
from shoal.log.flood_limits import admits_lines, limit_floods
from shoal.log.records import MAX_MESSAGE_CHARACTERS

_EMIT: Final = logging.StreamHandler.emit.__code__
# Keeps the printers alive. A model may replace `sys.stdout` and keep only its buffer, which a
# collected printer would close.
_printers: Final[list["_Printer"]] = []


class _PendingLine(threading.local):
    """The text that the current thread has printed since its last newline."""

    text = ""
    # Whether the start of the line has gone to the descriptor, so that the rest must follow it.
    partly_written = False


class _Printer(io.TextIOWrapper):
    """Replaces `sys.stdout` or `sys.stderr`, and logs whole lines at a fixed level."""

    def __init__(self, descriptor: int, stream: str, level: int) -> None:
        buffer = io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False))
        super().__init__(buffer, "utf-8", "backslashreplace")
        vars(self)["mode"] = "w"  # As `open` would set it.
        self._fields = {"stream": stream}
        self._level = level
        self._line = _PendingLine()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        # Text from the model's own `logging` handler keeps its record's level, which is read from
        # the caller's frame. Adding a handler of ours to the root logger would be simpler, but
        # would make the model's `basicConfig` do nothing.
        caller = sys._getframe().f_back
        if caller is not None and caller.f_code is _EMIT:
            self._log(caller.f_locals["record"].levelno, text.rstrip("\n"))
            return len(text)
        line = self._line
        whole, end, line.text = (line.text + text).rpartition("\n")
        if end and (line.partly_written or "\r" in whole.replace("\r\n", "\n").rstrip("\r")):
            self._write_to_descriptor(whole + end)
            line.partly_written = False
        elif whole.strip():
            self._log(self._level, whole.replace("\r\n", "\n").strip("\r\n"))
        if "\r" in line.text or len(line.text) > MAX_MESSAGE_CHARACTERS:
            self.flush()
        return len(text)

    def flush(self) -> None:
        line = self._line
        text, line.text = line.text, ""
        line.partly_written |= bool(text)
        self._write_to_descriptor(text)

    def _log(self, level: int, text: str) -> None:
        if admits_lines(self._fields["stream"], level, text, obeys_switches=False):
            logs.write(level, text, self._fields)

    def _write_to_descriptor(self, text: str) -> None:
        super().write(text)
        super().flush()


def capture_prints() -> None:
    """Call after `start_logging`. This also limits the rate of all that the worker logs."""
    limit_floods(of_lines=True)
    _printers[:] = _Printer(1, "stdout", logging.INFO), _Printer(2, "stderr", logging.WARNING)
    sys.stdout, sys.stderr = _printers
