"""Keeps gRPC's threads from hoarding the buffers of large messages that are long gone."""

import asyncio
from collections.abc import Callable
from typing import Final

from shoal.linux.heap import trim_heap

_IDLE_S: Final = 2.0  # As for a segment.


async def trim_when_idle(calls_begun: Callable[[], int]) -> None:
    """Return freed memory to the kernel, once for each pause in the calls."""
    seen = trimmed = 0
    while True:
        await asyncio.sleep(_IDLE_S)
        before, seen = seen, calls_begun()
        if before == seen != trimmed:
            trimmed = seen
            trim_heap()
