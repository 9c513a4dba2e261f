"""Brings what a worker, its native code and its children write to descriptors 1 and 2 into the log.

The scheduler holds the reading ends, so a worker's last words outlive it. It always reads, so no
model blocks for long, but it logs only so many lines, so no model takes over its loop.
"""

import io
import logging
import os
from collections import deque
from typing import Final

from shoal.log import logs
from shoal.log.flood_limits import BURST_LINES, LINES_A_SECOND
from shoal.log.records import Subject
from shoal.scheduler.core.events import Peer
from shoal.scheduler.shell.reactor import Reactor

MAX_LINE_BYTES: Final = 16_000
LAST_LINES: Final = 20  # Of a flood, these are logged all the same.

_READ_BYTES: Final = 64 << 10  # All that a pipe holds.
_REST_S: Final = 0.01  # After each read.
_HOLD_S: Final = 1.0  # For the rest of a line, or the end of a flood.
_BYTES_A_LINE: Final = 256  # A longer line counts as several.


class Lines:
    """Cuts a stream into lines, of bounded length and number."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._allowance, self._counted_ns = float(BURST_LINES), 0
        self._excess = 0
        self._last: deque[bytes] = deque(maxlen=LAST_LINES)

    @property
    def holding(self) -> bool:
        return bool(self._unfinished or self._excess)

    def feed(self, data: bytes, now_ns: int) -> list[str]:
        earned = (now_ns - self._counted_ns) / 1e9 * LINES_A_SECOND
        self._allowance, self._counted_ns = min(self._allowance + earned, BURST_LINES), now_ns
        *lines, rest = (self._unfinished + data).split(b"\n")
        # One byte over the limit shows that it was cut. A last \r may be overwritten by what comes.
        self._unfinished = _visible(rest)[: MAX_LINE_BYTES + 1] + b"\r" * rest.endswith(b"\r")
        taken = 0
        while taken < len(lines) and self._allowance >= 1 and not self._excess:
            self._allowance -= 1 + min(len(lines[taken]), MAX_LINE_BYTES) // _BYTES_A_LINE
            taken += 1
        self._excess += len(lines) - taken
        self._last += [_visible(one)[: _BYTES_A_LINE * 4] for one in lines[taken:][-LAST_LINES:]]
        return _texts(lines[:taken])

    def release(self) -> list[str]:
        """What has been held back."""
        left_out = self._excess - len(self._last)
        notice = [f"[{left_out} lines left out: the model writes too many]"] if left_out else []
        texts = notice + _texts([*self._last, self._unfinished])
        self._unfinished, self._excess = b"", 0
        self._last.clear()
        return texts


def _visible(line: bytes) -> bytes:
    """Of a progress bar, the last state."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _texts(lines: list[bytes]) -> list[str]:
    return [
        line[:MAX_LINE_BYTES].decode(errors="backslashreplace")
        + " [cut]" * (len(line) > MAX_LINE_BYTES)
        for line in map(_visible, lines)
        if line.strip()
    ]


class Outputs:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._pipes: dict[Peer, list[_Pipe]] = {}

    def open(self, peer: Peer, label: str, subject: Subject) -> tuple[int, int]:
        """Returns the worker's descriptors 1 and 2. Call `started` or `close` next."""
        pipes = self._pipes[peer] = []
        for stream in ("stdout", "stderr"):
            pipes.append(_Pipe(stream, label, subject, self._reactor))
        return pipes[0].writing.fileno(), pipes[1].writing.fileno()

    def started(self, peer: Peer, pid: int) -> None:
        for pipe in self._pipes[peer]:
            pipe.pid = pid
            pipe.writing.close()

    def close(self, peer: Peer) -> None:
        """Log all that is left. For when the worker has gone."""
        for pipe in self._pipes.pop(peer, ()):
            pipe.close()

    def close_all(self) -> None:
        for peer in list(self._pipes):
            self.close(peer)


class _Pipe:
    def __init__(self, stream: str, label: str, subject: Subject, reactor: Reactor) -> None:
        self._reading, writing = os.pipe()
        os.set_blocking(self._reading, False)
        self.writing = io.FileIO(writing, "w")
        self.pid = 0
        self._level = logging.INFO if stream == "stdout" else logging.WARNING
        self._fields = {**subject.fields(), "stream": stream}
        self._label = label
        self._reactor = reactor
        self._lines = Lines()
        self._open = True
        self._watched = self._release_is_due = False
        self._watch()

    def close(self) -> None:
        if self._open:
            self._unwatch()
            self._copy()
            self._release()
            self._open = False
            self.writing.close()
            os.close(self._reading)

    def _watch(self) -> None:
        if self._open:
            self._watched = True
            self._reactor.watch(self._reading, self._on_readable)

    def _unwatch(self) -> None:
        if self._watched:
            self._watched = False
            self._reactor.unwatch(self._reading)

    def _on_readable(self) -> None:
        self._unwatch()
        if not self._copy():
            self.close()
            return
        self._reactor.call_later(_REST_S, self._watch)
        if self._lines.holding and not self._release_is_due:
            self._release_is_due = True
            self._reactor.call_later(_HOLD_S, self._release)

    def _copy(self) -> bool:
        """False at the end of the stream."""
        try:
            data = os.read(self._reading, _READ_BYTES)
        except BlockingIOError:
            return True
        self._write(self._lines.feed(data, self._reactor.now_ns))
        return bool(data)

    def _release(self) -> None:
        self._release_is_due = False
        self._write(self._lines.release())

    def _write(self, texts: list[str]) -> None:
        for text in texts:
            logs.write(self._level, text, self._fields, self.pid, self._label)
