"""What an engine prints: passed on to the server's log, and its end kept for an error."""

import os
import re
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Final

KEPT_LINES: Final = 20
_MAX_LINE_BYTES: Final = 16_000
_SHOWN_CHARACTERS: Final = 400  # Of a line.
_CLOSING_S: Final = 1.0
# Uvicorn's access log, which not every engine can turn off. The server has one of its own.
# And the port that Uvicorn announces is not where it listens.
_NOISE: Final = re.compile(rb' - "(GET|POST) /\S* HTTP/1\.1" 200|Uvicorn running on http')


class Output:
    def __init__(self, pipe: IO[bytes]) -> None:
        self.muted = False
        self._last: deque[bytes] = deque(maxlen=KEPT_LINES)
        self._reader = threading.Thread(target=self._pass_on, args=(pipe,), daemon=True)
        self._reader.start()

    def wait_for_end(self) -> None:
        """The engine's children share the pipe, and one of them unlinks its semaphores."""
        self._reader.join(_CLOSING_S)

    def ending(self) -> str:
        self.wait_for_end()
        return ending(line.decode(errors="replace") for line in self._last.copy())

    def _pass_on(self, pipe: IO[bytes]) -> None:
        while line := pipe.readline(_MAX_LINE_BYTES):
            if line.strip() and not (self.muted or _NOISE.search(line)):
                self._last.append(line)
                with suppress(OSError):
                    os.write(1, line)  # The scheduler reads it, and limits a flood.


def ending(lines: Iterable[str]) -> str:
    """To follow a sentence about what went wrong."""
    shown = [line.rstrip().rpartition("\r")[2][:_SHOWN_CHARACTERS] for line in lines]
    last = "\n".join(f"  {line}" for line in shown[-KEPT_LINES:] if line)
    return f"; its output ends:\n{last}" if last else ", and printed nothing"
