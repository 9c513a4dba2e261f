"""Copies what a worker, its native code and its children write to descriptors 1 and 2 into the log.

The scheduler holds the read ends of the pipes, so a worker's last output is logged even after it
crashes. The scheduler always reads, so that no model blocks for long on a full pipe. But it limits
the rate of lines that it logs, so that no model can take over its loop.
"""

import io
import logging
import os
from collections import deque
from typing import Final

from shoal.log import logs
from shoal.log.flood_limits import BURST_LINES, CHARACTERS_A_LINE, LINES_A_SECOND, TokenBucket
from shoal.log.records import Subject
from shoal.scheduler.core.events import Peer
from shoal.scheduler.shell.reactor import Reactor

MAX_LINE_BYTES: Final = 16_000
LAST_LINES: Final = 20  # This many lines at the end of a flood are logged despite the rate limit.

_READ_BYTES: Final = 64 << 10  # The capacity of a pipe.
_READ_PAUSE_S: Final = 0.01  # A pipe is left alone for this long after each read.
_FLUSH_DELAY_S: Final = 1.0  # How long to wait for the rest of a line, or for the end of a flood.
_MAX_LAST_LINE_BYTES: Final = 1024  # The last lines of a flood are cut to this length.


class LineSplitter:
    """Splits a stream of bytes into lines, and limits their length and their rate."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._allowance = TokenBucket(BURST_LINES, LINES_A_SECOND)
        self._excess = 0  # How many lines were over the rate limit since the last flush.
        self._last: deque[bytes] = deque(maxlen=LAST_LINES)

    @property
    def has_pending(self) -> bool:
        return bool(self._unfinished or self._excess)

    def feed(self, data: bytes, now_ns: int) -> list[str]:
        """Take more bytes, and return the complete lines that may be logged now."""
        *lines, rest = (self._unfinished + data).split(b"\n")
        # Keep one byte over the limit, to show later that the line was cut. Keep a final \r too,
        # because the text after it will replace this line.
        self._unfinished = _visible(rest)[: MAX_LINE_BYTES + 1] + b"\r" * rest.endswith(b"\r")
        taken = 0
        while taken < len(lines) and not self._excess:
            cost = 1 + min(len(lines[taken]), MAX_LINE_BYTES) // CHARACTERS_A_LINE
            if not self._allowance.take(cost, now_ns / 1e9):
                break
            taken += 1
        self._excess += len(lines) - taken
        self._last += [_visible(one)[:_MAX_LAST_LINE_BYTES] for one in lines[taken:][-LAST_LINES:]]
        return _decoded(lines[:taken])

    def flush(self) -> list[str]:
        """Return what was held back: the count and the end of a flood, and an unfinished line."""
        left_out = self._excess - len(self._last)
        notice = [f"[{left_out} lines left out: the model writes too many]"] if left_out else []
        texts = notice + _decoded([*self._last, self._unfinished])
        self._unfinished, self._excess = b"", 0
        self._last.clear()
        return texts


def _visible(line: bytes) -> bytes:
    """The text after the last carriage return, such as the final state of a progress bar."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _decoded(lines: list[bytes]) -> list[str]:
    return [
        line[:MAX_LINE_BYTES].decode(errors="backslashreplace")
        + " [cut]" * (len(line) > MAX_LINE_BYTES)
        for line in map(_visible, lines)
        if line.strip()
    ]


class WorkerOutputs:
    """The pipes for the standard output and standard error of every worker."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._pipes: dict[Peer, list[_OutputPipe]] = {}

    def open(self, peer: Peer, label: str, subject: Subject) -> tuple[int, int]:
        """Return the descriptors to give the worker as 1 and 2. Call `started` or `close` next."""
        pipes = self._pipes[peer] = []
        for stream in ("stdout", "stderr"):
            pipes.append(_OutputPipe(stream, label, subject, self._reactor))
        return pipes[0].writing.fileno(), pipes[1].writing.fileno()

    def started(self, peer: Peer, pid: int) -> None:
        for pipe in self._pipes[peer]:
            pipe.started(pid)

    def close(self, peer: Peer) -> None:
        """Once a worker has exited, log the rest of its output and close its pipes."""
        for pipe in self._pipes.pop(peer, ()):
            pipe.close()

    def close_all(self) -> None:
        for peer in list(self._pipes):
            self.close(peer)


class _OutputPipe:
    """Logs the lines of one of a worker's two streams."""

    def __init__(self, stream: str, label: str, subject: Subject, reactor: Reactor) -> None:
        self._reading, writing = os.pipe()
        os.set_blocking(self._reading, False)
        self.writing = io.FileIO(writing, "w")
        self._pid = 0
        self._level = logging.INFO if stream == "stdout" else logging.WARNING
        self._fields = {**subject.fields(), "stream": stream}
        self._label = label
        self._reactor = reactor
        self._lines = LineSplitter()
        self._open = True
        self._watched = self._flush_is_scheduled = False
        self._watch()

    def started(self, pid: int) -> None:
        """Close our copy of the write end, now that the worker has its own."""
        self._pid = pid
        self.writing.close()

    def close(self) -> None:
        if self._open:
            self._unwatch()
            self._read()
            self._flush()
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
        if not self._read():
            self.close()
            return
        self._reactor.call_later(_READ_PAUSE_S, self._watch)
        if self._lines.has_pending and not self._flush_is_scheduled:
            self._flush_is_scheduled = True
            self._reactor.call_later(_FLUSH_DELAY_S, self._flush)

    def _read(self) -> bool:
        """Log what the pipe holds. Returns False at the end of the stream."""
        try:
            data = os.read(self._reading, _READ_BYTES)
        except BlockingIOError:
            return True
        self._write(self._lines.feed(data, self._reactor.now_ns))
        return bool(data)

    def _flush(self) -> None:
        self._flush_is_scheduled = False
        self._write(self._lines.flush())

    def _write(self, texts: list[str]) -> None:
        for text in texts:
            logs.write(self._level, text, self._fields, self._pid, self._label)
