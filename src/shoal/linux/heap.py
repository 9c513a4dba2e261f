"""Tells the C allocator which freed memory to keep for reuse, and which to give back."""

import ctypes
from collections.abc import Iterable
from typing import Final

_REUSED_BYTES: Final = 16 << 20
_GLIBC_MOST_BYTES: Final = 32 << 20  # Left to itself, glibc reuses nothing larger.
_MOST_KEPT_BYTES: Final = 1 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_libc: Final = ctypes.CDLL(None)
GLIBC: Final = _libc if hasattr(_libc, "malloc_trim") else None  # Others have none of its settings.


def share_one_heap() -> None:
    """Call it before threads start.

    glibc would give each a heap that keeps up to 32 MiB of freed buffers, and cannot be trimmed.
    """
    if GLIBC is not None:
        GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    if GLIBC is not None:
        GLIBC.malloc_trim(0)


def reuse_large_buffers() -> None:
    """Have glibc reuse freed buffers of up to 16 MiB, and keep twice that before it shrinks.

    It sets both thresholds from the largest mapped buffer that it has seen freed. Left at the size
    of one tensor, a batch of them is faulted in afresh each time. This buffer is never touched, and
    unlike `mallopt` it leaves the thresholds free to rise further.
    """
    bytes(_REUSED_BYTES)


class HugeBuffers:
    """Has glibc reuse buffers beyond its own limit, for as long as such tensors keep coming.

    Otherwise the kernel clears fresh pages for each copy, which takes longer than the copy.
    """

    def __init__(self) -> None:
        self._huge_bytes = 0

    def follow(self, segment_sizes_bytes: Iterable[int]) -> None:
        """Takes the segments that are mapped now. Those of huge tensors go when they lie idle."""
        huge_bytes = sum(size for size in segment_sizes_bytes if size >= _GLIBC_MOST_BYTES)
        before_bytes, self._huge_bytes = self._huge_bytes, huge_bytes
        if huge_bytes == before_bytes or GLIBC is None:
            return
        kept_bytes = min(2 * (huge_bytes + _GLIBC_MOST_BYTES), _MOST_KEPT_BYTES)
        GLIBC.mallopt(_M_MMAP_THRESHOLD, kept_bytes // 2)
        GLIBC.mallopt(_M_TRIM_THRESHOLD, kept_bytes)
        if huge_bytes < before_bytes:
            trim_heap()
