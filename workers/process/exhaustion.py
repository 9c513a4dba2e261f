"""Decides, after a model's error, whether the worker is out of descriptors, threads or memory.

The error's text cannot decide this. A request may have asked for more than any process could have,
and a client can get its own words into an error. So the text only says which resource to test. The
worker is exhausted if it cannot acquire as much again as it has acquired since the model loaded, or
even a small minimum. A new worker then has at least twice the room.

A model may also catch the error and raise another. So after any error all three resources are
tested, at a limited rate and for a smaller amount: a healthy worker may well be using more than
half of its limit.

Some resources, such as a GPU's memory, cannot be tested from here. For those, the worker is
replaced once `MAX_BATCHES_IN_A_ROW` consecutive batches have failed with such an error.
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
# How Python, C and C++ libraries, PyTorch and ONNX Runtime word the lack of each resource.
_ERROR_PATTERNS: Final = {
    _DESCRIPTORS: r"too many open files|out of file descriptors",
    _THREADS: r"(start|create|spawn) (a )?(new )?thread|pthread_create|thread creation"
    r"|resource temporarily unavailable",
    _MEMORY: r"MemoryError|out of memory|bad_alloc|(cannot|can't|failed to|unable to) allocate",
}
# These errors begin with the exception's type, which no client can forge.
_TRUSTED_ERRORS: Final = re.compile(
    r"\w*MemoryError: |\w+Error: \[Errno (12|23|24)\]|RuntimeError: can't start new thread"
)
# A MemoryError has no text, so a model that passes on `str(error)` gives one of these.
_EMPTY_MESSAGES: Final = frozenset(("", "TritonModelException: "))
# An error that names so large a size is the request's fault, and says nothing about the worker.
_ABSURD_SIZE: Final = re.compile(r"\d [TPE]iB")

_MIN_DESCRIPTORS: Final = 8
_MIN_THREADS: Final = 2
# The limit on threads is shared with other processes, so a test starts at most this many.
_MAX_THREADS: Final = 64
_MIN_BYTES: Final = 16 << 20
# For a resource that the error does not name, there must be room for an eighth of its growth.
_SPARE_DIVISOR: Final = 8
_MIN_INTERVAL_S: Final = 0.1
_CHECKING_SHARE: Final = 0.01  # The largest share of the worker's time that the tests may take.


class _ResourceUsage(Struct, frozen=True):
    descriptors: int = 0
    threads: int = 0
    memory_bytes: int = 0  # The size of the address space.


class ExhaustionCheck:
    """Compares the process's use of resources with what it was when this object was made."""

    def __init__(self, batches: Callable[[], int], on_gpu: bool) -> None:
        """Call once the model has loaded. `batches` returns how many batches have ended so far."""
        # Each library words a full GPU differently, so on a GPU any matching error is trusted.
        self._on_gpu = on_gpu
        self._batches = batches
        self._in_a_row = self._last_batch = 0
        self._next_check_s = 0.0
        self._after_load = _ResourceUsage()
        with suppress(OSError):
            self._after_load = _usage()

    def reason(self, errors: Sequence[str]) -> str | None:
        """Return why this worker must be replaced, or None.

        Other requests' clients may see the reason, so it quotes nothing from `errors`.
        """
        text = "\n".join(error for error in set(errors) if not _ABSURD_SIZE.search(error))
        suspects = [
            name
            for name, pattern in _ERROR_PATTERNS.items()
            if re.search(pattern, text, re.IGNORECASE)
        ]
        exhausted = self._exhausted_resource(
            suspects if _EMPTY_MESSAGES.isdisjoint(errors) else [*suspects, _MEMORY]
        )
        credible = suspects and (self._on_gpu or any(map(_TRUSTED_ERRORS.match, errors)))
        if exhausted is None and credible and self._count_batch() >= MAX_BATCHES_IN_A_ROW:
            exhausted = f"{suspects[0]} in {MAX_BATCHES_IN_A_ROW} batches in a row"
        return None if exhausted is None else f"it has run out of {exhausted}"

    def _count_batch(self) -> int:
        """Count the current batch as failed, once, and return how many in a row have failed."""
        batch = self._batches()
        if batch > self._last_batch + 1:
            self._in_a_row = 0
        self._in_a_row += batch != self._last_batch or not self._in_a_row
        self._last_batch = batch
        return self._in_a_row

    def _exhausted_resource(self, suspects: list[str]) -> str | None:
        started_s = monotonic()
        try:
            # A library may report a lack of descriptors in any words, and opening one is cheap.
            os.close(os.open(os.devnull, os.O_RDONLY))
            if not suspects and started_s < self._next_check_s:
                return None
            exhausted = _first_exhausted(_usage(), self._after_load, suspects)
        except MemoryError:
            return _MEMORY
        except OSError as error:
            return _DESCRIPTORS if error.errno in (errno.EMFILE, errno.ENFILE) else None
        took_s = monotonic() - started_s
        self._next_check_s = started_s + max(_MIN_INTERVAL_S, took_s / _CHECKING_SHARE)
        return exhausted


def _first_exhausted(
    now: _ResourceUsage, before: _ResourceUsage, suspects: list[str]
) -> str | None:
    def wanted(resource_name: str, growth: int, minimum: int) -> int:
        if resource_name in suspects:
            return max(growth, minimum)
        # Never ask for more than the growth, or a new worker would be little better off.
        return max(min(growth, minimum), growth // _SPARE_DIVISOR, 0)

    descriptors = wanted(_DESCRIPTORS, now.descriptors - before.descriptors, _MIN_DESCRIPTORS)
    threads = wanted(_THREADS, now.threads - before.threads, _MIN_THREADS)
    size_bytes = wanted(_MEMORY, now.memory_bytes - before.memory_bytes, _MIN_BYTES)
    room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - now.descriptors
    checks = {
        _DESCRIPTORS: lambda: room >= descriptors,
        _MEMORY: lambda: not size_bytes or _can_map(size_bytes),
        _THREADS: lambda: _can_start(threads),
    }
    # Threads need memory too. If both are short, name the one that the error mentions.
    names = sorted(checks, key=lambda name: name not in suspects)
    return next((name for name in names if not checks[name]()), None)


def _usage() -> _ResourceUsage:
    """Read /proc directly, because importing psutil would cost every worker memory."""
    process = Path("/proc/self")
    descriptors, threads = (len(list((process / name).iterdir())) for name in ("fd", "task"))
    pages = int((process / "statm").read_bytes().split()[0])
    return _ResourceUsage(descriptors, threads, pages * mmap.PAGESIZE)


def _can_start(count: int) -> bool:
    finished = threading.Event()
    started = []
    try:
        for _ in range(min(count, _MAX_THREADS)):
            thread = threading.Thread(target=finished.wait, daemon=True)
            thread.start()
            started.append(thread)
    except (RuntimeError, MemoryError):
        return False
    finally:
        finished.set()
        for thread in started:
            thread.join()
    return True


def _can_map(size_bytes: int) -> bool:
    """Return whether this much can be mapped. No page is touched, so the test uses no memory.

    CUDA or a mapped file may have taken more address space than the machine has memory. The kernel
    refuses a single mapping that large whatever the limits are, so the test is capped.
    """
    size_bytes = min(size_bytes, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2)
    try:
        mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True
