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
REST_TURNS: Final = 32
SLICE_BYTES: Final = 1 << 20  # Copying, hashing or encrypting this takes about a millisecond.

_SLOW_PIECE_S: Final = 0.0005
_HUGE_PAGES_FROM_BYTES: Final = 32 << 20  # Below this, malloc reuses pages that it already has.
_madvise: Final = ctypes.CDLL(None).madvise


class Pacer:
    """Limits how much of each turn goes to work that is too small for a helper, but adds up.

    The loop accepts only one connection in a turn, so short turns are not enough: a health check
    behind a crowd of new connections would wait for a piece of work for each. After a turn with
    slow pieces, the pacer therefore *rests* for some turns. Those take microseconds if the loop has
    nothing else to do, and never longer than the work took.
    """

    def __init__(self) -> None:
        self._started_s = 0.0  # When this turn's first piece of work began.
        self._pieces = 0  # How many this turn has had.
        self._rest_until_s = 0.0
        self._waiting = asyncio.Lock()

    def has_time(self) -> bool:
        """Return whether another piece of work may be done in this turn."""
        now_s = monotonic()
        if now_s < self._rest_until_s or (self._pieces and now_s >= self._started_s + TURN_S):
            return False
        if not self._pieces:
            self._started_s = now_s
            asyncio.get_running_loop().call_soon(self._end_turn)
        self._pieces += 1
        return True

    async def wait(self) -> None:
        """Return when a piece of work may be done. Those who must wait go in order, one a turn."""
        if self.has_time():
            return
        async with self._waiting:
            await asyncio.sleep(0)
            while monotonic() < self._rest_until_s:
                await asyncio.sleep(0)
        self.has_time()  # Count the piece. It goes ahead even if newcomers have used up the turn.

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
        now_s, pieces, self._pieces = monotonic(), self._pieces, 0
        if (spent_s := now_s - self._started_s) > pieces * _SLOW_PIECE_S:
            self._rest_until_s = now_s + min(spent_s, TURN_S)
            self._rest(REST_TURNS)

    def _rest(self, turns: int) -> None:
        if turns and monotonic() < self._rest_until_s:
            asyncio.get_running_loop().call_soon(self._rest, turns - 1)
        else:
            self._rest_until_s = 0.0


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
