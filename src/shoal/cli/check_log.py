"""Reads the log of the temporary scheduler of `shoal check --load` while it is being written."""

import fcntl
import os
import re
import tempfile
from collections import deque
from pathlib import Path
from typing import Final

import msgspec

from shoal.log.logs import MISSING_CALLEE

MAX_LINES: Final = 60
_STACK: Final = "the stack of worker "  # Begins the record of a crash or a hang.
_FRAME: Final = re.compile(r'File "([^"\n]+)", line (\d+)')
_READ_BYTES: Final = 1 << 20


class _Record(msgspec.Struct):
    message: str
    level: str = ""


class SchedulerLog:
    """Keeps the last lines, and picks out what the check must act on. Call `read` to catch up."""

    def __init__(self) -> None:
        # It has no name, so nothing is left to remove. A pipe would lose records in a flood.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor = self._file.fileno()
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._offset = 0
        self._unfinished = b""
        self.clear()

    def close(self) -> None:
        self._file.close()

    def clear(self) -> None:
        """Forget what has been read so far."""
        self.missing_callees: set[str] = set()  # Asked for by a model while they were not loaded.
        self.has_stack = False  # Whether the stack of a crashed or hung worker has come.
        self._frames: list[tuple[str, str]] = []  # Of the last traceback or stack, innermost first.
        self._lines: deque[str] = deque(maxlen=MAX_LINES)
        self._line_count = 0

    def read(self) -> None:
        size_bytes = os.fstat(self.descriptor).st_size
        while self._offset < size_bytes:
            data = os.pread(self.descriptor, _READ_BYTES, self._offset)
            self._offset += len(data)
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            for line in lines:
                try:
                    self._take(msgspec.json.decode(line, type=_Record))
                except (msgspec.DecodeError, UnicodeError):  # Written before logging was set up.
                    self._take(_Record(line.decode(errors="replace")))

    def last_lines(self) -> list[str]:
        left_out = self._line_count - len(self._lines)
        return [f"[{left_out} earlier lines left out]"] * bool(left_out) + list(self._lines)

    def innermost_line(self, model: str, folder: Path) -> str | None:
        """Where the last traceback or stack was in this model's own files, if it was in any."""
        for path, line in self._frames:
            _, found, inside = path.rpartition(f"/{model}/")
            if found and os.path.isfile(folder / inside):  # noqa: PTH113 - It never raises.
                return f"{inside}, line {line}"
        return None

    def _take(self, record: _Record) -> None:
        message = record.message
        if record.level == "verbose":
            if message.startswith(MISSING_CALLEE):
                self.missing_callees.add(message.removeprefix(MISSING_CALLEE))
            return
        if record.level == "error" and message.startswith("cannot load model "):
            return  # The report has this as the error itself.
        if record.level == "error" and (frames := _FRAME.findall(message)):
            is_stack = message.startswith(_STACK)
            self._frames = frames if is_stack else frames[::-1]
            self.has_stack |= is_stack
        lines = message.splitlines()
        self._lines += lines
        self._line_count += len(lines)
