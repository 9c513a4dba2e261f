"""Passes an engine's output on to the server's log, and keeps its last lines for errors."""

import os
import re
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Final

KEPT_LINES: Final = 20
_MAX_LINE_BYTES: Final = 16_000
_SHOWN_CHARACTERS: Final = 400  # An error quotes this much of each line.
_CLOSING_S: Final = 1.0
# These lines are dropped. One is Uvicorn's access log, which repeats the server's own and which not
# every engine can turn off. The other announces a port on which the engine does not listen.
_NOISE: Final = re.compile(rb' - "(GET|POST) /\S* HTTP/1\.1" 200|Uvicorn running on http')


class EngineLog:
    """Reads the pipe that has an engine's stdout and stderr, on a thread of its own."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.muted = False
        self._last: deque[bytes] = deque(maxlen=KEPT_LINES)
        self._reader = threading.Thread(target=self._forward, args=(pipe,), daemon=True)
        self._reader.start()

    def wait_for_end(self) -> None:
        """Wait briefly for the pipe to close.

        The engine's children share the pipe, so this also gives time to the one that unlinks its
        semaphores.
        """
        self._reader.join(_CLOSING_S)

    def quote_last_lines(self) -> str:
        self.wait_for_end()
        return quote_last_lines(line.decode(errors="replace") for line in self._last.copy())

    def _forward(self, pipe: IO[bytes]) -> None:
        while line := pipe.readline(_MAX_LINE_BYTES):
            if line.strip() and not (self.muted or _NOISE.search(line)):
                self._last.append(line)
                with suppress(OSError):
                    os.write(1, line)  # The scheduler logs a worker's stdout, and limits its rate.


def quote_last_lines(lines: Iterable[str]) -> str:
    """Return a clause that quotes a program's last output, to append to an error message."""
    shown = [line.rstrip().rpartition("\r")[2][:_SHOWN_CHARACTERS] for line in lines]
    last = "\n".join(f"  {line}" for line in shown[-KEPT_LINES:] if line)
    return f"; its output ends:\n{last}" if last else ", and printed nothing"
