"""Tells the C allocator which freed memory to keep for reuse, and which to give back."""

import ctypes
from collections.abc import Iterable
from typing import Final

_REUSED_BYTES: Final = 16 << 20
_GLIBC_MOST_BYTES: Final = 32 << 20  # Left to itself, glibc reuses nothing larger.
_MOST_KEPT_BYTES: Final = 1 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_libc: Final = ctypes.CDLL(None)
GLIBC: Final = _libc if hasattr(_libc, "malloc_trim") else None  # None under any other C library.


def share_one_heap() -> None:
    """Make all threads allocate from the main heap. Call this before any thread starts.

    Otherwise glibc gives each thread a heap of its own, which keeps up to 32 MiB of freed buffers
    that `trim_heap` cannot return.
    """
    if GLIBC is not None:
        GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Return freed memory to the kernel."""
    if GLIBC is not None:
        GLIBC.malloc_trim(0)


def reuse_large_buffers() -> None:
    """Have glibc reuse freed buffers of up to 16 MiB, and keep twice that before it shrinks.

    glibc sets both thresholds from the largest mapped buffer that it has seen freed. If that is one
    tensor, the pages for a batch of tensors are returned and faulted in again for every batch. So
    this allocates one large buffer and frees it, without touching its pages. Unlike `mallopt`, that
    leaves the thresholds free to rise further.
    """
    bytes(_REUSED_BYTES)


class HugeBuffers:
    """Has glibc reuse buffers of over 32 MiB, for as long as tensors of that size keep coming.

    Otherwise the kernel clears fresh pages for each copy, which takes longer than the copy.
    """

    def __init__(self) -> None:
        self._huge_bytes = 0

    def adjust_to(self, segment_sizes_bytes: Iterable[int]) -> None:
        """Fit glibc's thresholds to the segments of shared memory that are mapped now.

        A huge tensor has a segment to itself, which is unmapped soon after such tensors stop.
        """
        huge_bytes = sum(size for size in segment_sizes_bytes if size >= _GLIBC_MOST_BYTES)
        before_bytes, self._huge_bytes = self._huge_bytes, huge_bytes
        if huge_bytes == before_bytes or GLIBC is None:
            return
        kept_bytes = min(2 * (huge_bytes + _GLIBC_MOST_BYTES), _MOST_KEPT_BYTES)
        GLIBC.mallopt(_M_MMAP_THRESHOLD, kept_bytes // 2)
        GLIBC.mallopt(_M_TRIM_THRESHOLD, kept_bytes)
        if huge_bytes < before_bytes:
            trim_heap()
