"""Reads the temporary scheduler's JSON log while it is being written."""

import fcntl
import os
import re
import tempfile
from collections import deque
from pathlib import Path
from typing import Final

import msgspec

from shoal.log.logs import AUDIT_PREFIX, MISSING_CALLEE

MAX_LINES: Final = 60
_STACK_PREFIX: Final = "the stack of worker "  # How the record of a crashed or hung worker begins.
_FRAME: Final = re.compile(r'File "([^"\n]+)", line (\d+)')
_READ_BYTES: Final = 1 << 20


class _JsonLogLine(msgspec.Struct):
    message: str
    level: str = ""
    client: str = ""  # Set in an audit record, but never in a line that a model has printed.


class SchedulerLog:
    """The file that the scheduler logs to, and what has been learnt from it so far.

    It keeps the last lines, the last traceback, and the models that a loading model asked for. Call
    `read` to take in what has been logged since the last call.
    """

    def __init__(self) -> None:
        # The file has no name, so it cannot be left behind. A pipe would not do, because the
        # scheduler drops records when a pipe is full.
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
        self.missing_callees: set[str] = set()  # Models that were asked for while not loaded.
        self.has_stack = False  # Whether a crashed or hung worker's stack has been logged.
        # The file and line of each frame in the last traceback or stack, innermost first.
        self._frames: list[tuple[str, str]] = []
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
                    self._add_record(msgspec.json.decode(line, type=_JsonLogLine))
                # The line is not JSON, because it was written before logging was set up.
                except (msgspec.DecodeError, UnicodeError):
                    self._add_record(_JsonLogLine(line.decode(errors="replace")))

    def last_lines(self) -> list[str]:
        left_out = self._line_count - len(self._lines)
        return [f"[{left_out} earlier lines left out]"] * bool(left_out) + list(self._lines)

    def innermost_line(self, model: str, folder: Path) -> str | None:
        """Name the innermost frame of the last traceback that is in the model's own files."""
        for path, line in self._frames:
            _, found, inside = path.rpartition(f"/{model}/")
            if found and os.path.isfile(folder / inside):  # noqa: PTH113 - Path.is_file can raise.
                return f"{inside}, line {line}"
        return None

    def _add_record(self, record: _JsonLogLine) -> None:
        message = record.message
        if record.level == "verbose":
            if message.startswith(MISSING_CALLEE):
                self.missing_callees.add(message.removeprefix(MISSING_CALLEE))
            return
        if record.client and message.startswith(AUDIT_PREFIX):
            return  # It records one of the check's own commands, and says nothing of the model.
        if record.level == "error" and message.startswith("cannot load model "):
            return  # The check already prints this message as the error.
        if record.level == "error" and (frames := _FRAME.findall(message)):
            is_stack = message.startswith(_STACK_PREFIX)
            self._frames = frames if is_stack else frames[::-1]
            self.has_stack |= is_stack
        lines = message.splitlines()
        self._lines += lines
        self._line_count += len(lines)
