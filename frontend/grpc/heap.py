"""Keeps gRPC's threads from hoarding the buffers of large messages that are long gone."""

import asyncio
import ctypes
from collections.abc import Callable
from typing import Final

_IDLE_S: Final = 2.0  # As for a segment.
_M_ARENA_MAX: Final = -8

_libc: Final = ctypes.CDLL(None)
_is_glibc: Final = hasattr(_libc, "malloc_trim")


def share_one_heap() -> None:
    """Call it before gRPC starts its threads.

    glibc would give each a heap that keeps up to 32 MiB of freed buffers, and cannot be trimmed.
    """
    if _is_glibc:
        _libc.mallopt(_M_ARENA_MAX, 1)


async def trim_when_idle(calls_begun: Callable[[], int]) -> None:
    """Return freed memory to the kernel, once for each pause in the calls."""
    seen = trimmed = 0
    while _is_glibc:
        await asyncio.sleep(_IDLE_S)
        before, seen = seen, calls_begun()
        if before == seen != trimmed:
            trimmed = seen
            _libc.malloc_trim(0)
