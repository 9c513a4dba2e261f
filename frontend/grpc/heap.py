"""Keeps gRPC's threads from hoarding the buffers of large messages that are long gone."""

import asyncio
from collections.abc import Callable
from typing import Final

from shoal.ipc.heap import GLIBC

_IDLE_S: Final = 2.0  # As for a segment.
_M_ARENA_MAX: Final = -8


def share_one_heap() -> None:
    """Call it before gRPC starts its threads.

    glibc would give each a heap that keeps up to 32 MiB of freed buffers, and cannot be trimmed.
    """
    if GLIBC is not None:
        GLIBC.mallopt(_M_ARENA_MAX, 1)


async def trim_when_idle(calls_begun: Callable[[], int]) -> None:
    """Return freed memory to the kernel, once for each pause in the calls."""
    seen = trimmed = 0
    while GLIBC is not None:
        await asyncio.sleep(_IDLE_S)
        before, seen = seen, calls_begun()
        if before == seen != trimmed:
            trimmed = seen
            GLIBC.malloc_trim(0)
