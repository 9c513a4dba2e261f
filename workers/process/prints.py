"""Makes log records of what a model prints in Python.

The worker writes these itself, since only it knows which requests it is running. What is not a
whole, plain line goes to the real descriptor, which the scheduler reads.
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
_printers: Final[list["_Printer"]] = []  # A model may keep only the buffer of one.


class _Line(threading.local):
    text = ""
    begun = False  # Whether some of it has gone to the descriptor, so that the rest must follow.


class _Printer(io.TextIOWrapper):
    def __init__(self, descriptor: int, stream: str, level: int) -> None:
        buffer = io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False))
        super().__init__(buffer, "utf-8", "backslashreplace")
        vars(self)["mode"] = "w"  # As `open` would set it.
        self._fields = {"stream": stream}
        self._level = level
        self._line = _Line()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        # A handler of ours on the root logger would make the model's `basicConfig` do nothing. So
        # the model's own handler does the formatting, and the level is taken from its frame.
        caller = sys._getframe().f_back
        if caller is not None and caller.f_code is _EMIT:
            self._log(caller.f_locals["record"].levelno, text.rstrip("\n"))
            return len(text)
        line = self._line
        whole, end, line.text = (line.text + text).rpartition("\n")
        if end and (line.begun or "\r" in whole.replace("\r\n", "\n").rstrip("\r")):
            self._pass_on(whole + end)
            line.begun = False
        elif whole.strip():
            self._log(self._level, whole.replace("\r\n", "\n").strip("\r\n"))
        if "\r" in line.text or len(line.text) > MAX_MESSAGE_CHARACTERS:
            self.flush()
        return len(text)

    def flush(self) -> None:
        line = self._line
        text, line.text = line.text, ""
        line.begun |= bool(text)
        self._pass_on(text)

    def _log(self, level: int, text: str) -> None:
        if admits_lines(self._fields["stream"], level, text, obeys_switches=False):
            logs.write(level, text, self._fields)

    def _pass_on(self, text: str) -> None:
        super().write(text)
        super().flush()


def capture_prints() -> None:
    """Call after `start_logging`. It also limits all else that this worker logs."""
    limit_floods(of_lines=True)
    _printers[:] = _Printer(1, "stdout", logging.INFO), _Printer(2, "stderr", logging.WARNING)
    sys.stdout, sys.stderr = _printers
