"""Returns the memory of large gRPC messages to the kernel, where malloc would keep it."""

import asyncio
from collections.abc import Callable
from typing import Final

from shoal.linux.heap import trim_heap

_IDLE_S: Final = 2.0  # About as long as an idle segment of shared memory is kept.


async def trim_when_idle(calls_begun: Callable[[], int]) -> None:
    """Return freed memory to the kernel, once for each pause in the calls."""
    seen = trimmed = 0
    while True:
        await asyncio.sleep(_IDLE_S)
        before, seen = seen, calls_begun()
        if before == seen != trimmed:
            trimmed = seen
            trim_heap()
