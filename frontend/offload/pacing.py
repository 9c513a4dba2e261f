"""Spreads work over turns of the event loop, so that other clients are served in between."""

import asyncio
import ctypes
import io
import mmap
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Final

from shoal.frontend.offload.jobs import Buffer

TURN_S: Final = 0.01  # Once a turn has spent this long, paced work waits for a later one.
SLICE_BYTES: Final = 1 << 20  # Copying, hashing or encrypting this takes about a millisecond.

_HUGE_PAGES_FROM_BYTES: Final = 32 << 20  # Below this, malloc reuses pages that it already has.
_madvise: Final = ctypes.CDLL(None).madvise


class Pacer:
    """Limits how much of each turn goes to work that is too small for a helper, but adds up."""

    def __init__(self) -> None:
        self._deadline_s: float | None = None  # Set by the first question in each turn.
        self._waiting = asyncio.Lock()

    def has_time(self) -> bool:
        """Return whether this turn has time left for another piece of work."""
        if self._deadline_s is not None:
            return monotonic() < self._deadline_s
        self._deadline_s = monotonic() + TURN_S
        asyncio.get_running_loop().call_soon(self._end_turn)
        return True

    async def wait(self) -> None:
        """Return when a piece of work may be done. Those who must wait go in order, one a turn."""
        if not self.has_time():
            async with self._waiting:
                await asyncio.sleep(0)
            self.has_time()  # The caller's work counts towards the new turn.

    async def copy(self, source: Buffer, target: memoryview) -> None:
        view = memoryview(source)
        for part in slices(len(view)):
            await self.wait()
            target[part] = view[part]

    async def join(self, parts: Sequence[Buffer]) -> bytes:
        """Return the same as `b"".join(parts)`."""
        size_bytes = sum(map(len, parts))
        if size_bytes <= SLICE_BYTES or (len(parts) == 1 and type(parts[0]) is bytes):
            return b"".join(parts)
        builder, offset = BytesBuilder(size_bytes), 0
        for part in parts:
            await self.copy(part, builder.view[offset:])
            offset += len(part)
        return builder.finish()

    def _end_turn(self) -> None:
        self._deadline_s = None


def slices(size_bytes: int) -> Iterator[slice]:
    for start in range(0, size_bytes, SLICE_BYTES):
        yield slice(start, min(start + SLICE_BYTES, size_bytes))


class BytesBuilder:
    """Makes a `bytes` of known size, which is filled bit by bit through `view`.

    A `bytearray` would need a copy at the end. `BytesIO` adopts the `bytes` that it is given, and
    gives it back without a copy, provided that nothing else refers to it.
    """

    def __init__(self, size_bytes: int) -> None:
        self._file = io.BytesIO(bytes(size_bytes))
        self.view = self._file.getbuffer()
        if size_bytes >= _HUGE_PAGES_FROM_BYTES:
            _use_huge_pages(self.view)

    def finish(self) -> bytes:
        self.view.release()
        return self._file.getvalue()


def _use_huge_pages(view: memoryview) -> None:
    """Ask for huge pages. Freeing a gigabyte of small ones would itself stall the loop."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    skipped = -address % mmap.PAGESIZE
    length = (len(view) - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
