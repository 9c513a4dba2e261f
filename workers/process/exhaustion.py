"""After a model's error: whether the worker has run out of descriptors, threads or memory.

The error alone cannot tell. A request may have asked for more than any process could have, and a
client can get its words into an error. So the words only say what to try. The worker is exhausted
if it cannot take once more what it has gathered since the model loaded, or even a small amount.
A new worker then has at least twice the room.

A model may also catch the error and give other words. So after any error, at a limited rate, all
three resources are tried, but for less: a sound worker may well hold more than half of its limit.

What cannot be tried from here, such as a GPU's memory, shows as one such error after another.
"""

import errno
import mmap
import os
import re
import resource
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Final

from msgspec import Struct

MAX_BATCHES_IN_A_ROW: Final = 16

_DESCRIPTORS: Final = "file descriptors"
_THREADS: Final = "threads"
_MEMORY: Final = "memory"
# As Python, C and C++ libraries, PyTorch and ONNX Runtime word it.
_WORDS: Final = {
    _DESCRIPTORS: r"too many open files|out of file descriptors",
    _THREADS: r"(start|create|spawn) (a )?(new )?thread|pthread_create|thread creation"
    r"|resource temporarily unavailable",
    _MEMORY: r"MemoryError|out of memory|bad_alloc|(cannot|can't|failed to|unable to) allocate",
}
# These begin with the exception's type, which no client can choose.
_CERTAIN: Final = re.compile(
    r"\w*MemoryError: |\w+Error: \[Errno (12|23|24)\]|RuntimeError: can't start new thread"
)
# A MemoryError has no text, so this is what comes of a model's passing on `str(error)`.
_BLANK: Final = frozenset(("", "TritonModelException: "))
_ABSURD_SIZE: Final = re.compile(r"\d [TPE]iB")

_MIN_DESCRIPTORS: Final = 8
_MIN_THREADS: Final = 2
_MAX_THREADS: Final = 64  # Their limit is shared with other processes, so only so many are tried.
_MIN_BYTES: Final = 16 << 20
# After an error that names no resource, there must be room for an eighth of what was gathered.
_SPARE_DIVISOR: Final = 8
_MIN_INTERVAL_S: Final = 0.1
_CHECKING_SHARE: Final = 0.01  # Of the worker's time, at most.


class _Usage(Struct, frozen=True):
    descriptors: int = 0
    threads: int = 0
    memory_bytes: int = 0  # Of address space.


class ExhaustionCheck:
    """Make it once the model has loaded. `batches` says how many the worker has ended."""

    def __init__(self, batches: Callable[[], int], on_gpu: bool) -> None:
        self._on_gpu = on_gpu  # Each library has its own words for a full GPU.
        self._batches = batches
        self._in_a_row = self._last_batch = 0
        self._next_check_s = 0.0
        self._after_load = _Usage()
        with suppress(OSError):
            self._after_load = _usage()

    def reason(self, errors: Sequence[str]) -> str | None:
        """Why this worker must be replaced, if it must. Other clients may be told it."""
        text = "\n".join(error for error in set(errors) if not _ABSURD_SIZE.search(error))
        suspects = [name for name, words in _WORDS.items() if re.search(words, text, re.IGNORECASE)]
        lacking = self._lacking(suspects if _BLANK.isdisjoint(errors) else [*suspects, _MEMORY])
        credible = suspects and (self._on_gpu or any(map(_CERTAIN.match, errors)))
        if lacking is None and credible and self._count_batch() >= MAX_BATCHES_IN_A_ROW:
            lacking = f"{suspects[0]} in {MAX_BATCHES_IN_A_ROW} batches in a row"
        return lacking and f"it has run out of {lacking}"

    def _count_batch(self) -> int:
        batch = self._batches()
        if batch > self._last_batch + 1:
            self._in_a_row = 0
        self._in_a_row += batch != self._last_batch or not self._in_a_row
        self._last_batch = batch
        return self._in_a_row

    def _lacking(self, suspects: list[str]) -> str | None:
        started_s = monotonic()
        try:
            # A library may report a lack of descriptors as anything, and one is cheap to try.
            os.close(os.open(os.devnull, os.O_RDONLY))
            if not suspects and started_s < self._next_check_s:
                return None
            lacking = _first_lacking(_usage(), self._after_load, suspects)
        except MemoryError:
            return _MEMORY
        except OSError as error:
            return _DESCRIPTORS if error.errno in (errno.EMFILE, errno.ENFILE) else None
        took_s = monotonic() - started_s
        self._next_check_s = started_s + max(_MIN_INTERVAL_S, took_s / _CHECKING_SHARE)
        return lacking


def _first_lacking(now: _Usage, before: _Usage, suspects: list[str]) -> str | None:
    def wanted(resource_name: str, gathered: int, minimum: int) -> int:
        if resource_name in suspects:
            return max(gathered, minimum)
        # Never more than it has gathered, or a new worker would be little better off.
        return max(min(gathered, minimum), gathered // _SPARE_DIVISOR, 0)

    descriptors = wanted(_DESCRIPTORS, now.descriptors - before.descriptors, _MIN_DESCRIPTORS)
    threads = wanted(_THREADS, now.threads - before.threads, _MIN_THREADS)
    size_bytes = wanted(_MEMORY, now.memory_bytes - before.memory_bytes, _MIN_BYTES)
    room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - now.descriptors
    checks = {
        _DESCRIPTORS: lambda: room >= descriptors,
        _MEMORY: lambda: not size_bytes or _can_map(size_bytes),
        _THREADS: lambda: _can_start(threads),
    }
    # Threads need memory too, so where both are short the error's words decide which is named.
    names = sorted(checks, key=lambda name: name not in suspects)
    return next((name for name in names if not checks[name]()), None)


def _usage() -> _Usage:
    """Without psutil, which would cost every worker memory."""
    process = Path("/proc/self")
    descriptors, threads = (len(list((process / name).iterdir())) for name in ("fd", "task"))
    pages = int((process / "statm").read_bytes().split()[0])
    return _Usage(descriptors, threads, pages * mmap.PAGESIZE)


def _can_start(count: int) -> bool:
    over = threading.Event()
    started = []
    try:
        for _ in range(min(count, _MAX_THREADS)):
            thread = threading.Thread(target=over.wait, daemon=True)
            thread.start()
            started.append(thread)
    except (RuntimeError, MemoryError):
        return False
    finally:
        over.set()
        for thread in started:
            thread.join()
    return True


def _can_map(size_bytes: int) -> bool:
    """The pages are never touched, so this costs no memory.

    Address space that CUDA or a mapped file has taken may be more than the machine's memory, which
    the kernel would refuse in one piece whatever the limits are.
    """
    size_bytes = min(size_bytes, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2)
    try:
        mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True
