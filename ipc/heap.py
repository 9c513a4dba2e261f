"""Keeps the C allocator from returning tensor-sized buffers to the kernel after every batch."""

from typing import Final

_REUSED_BYTES: Final = 16 << 20


def reuse_large_buffers() -> None:
    """Have glibc reuse freed buffers of up to 16 MiB, and keep twice that before it shrinks.

    It sets both thresholds from the largest mapped buffer that it has seen freed. Left at the size
    of one tensor, a batch of them is faulted in afresh each time. This buffer is never touched, and
    unlike `mallopt` it leaves the thresholds free to rise further.
    """
    bytes(_REUSED_BYTES)
