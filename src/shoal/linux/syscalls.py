"""System calls that `os` and `signal` lack in a Python built for old systems, such as conda's."""

import ctypes
import fcntl
import os
from typing import Final

# The C library has functions for these only since 2022. The numbers are the same on x86 and Arm.
_PIDFD_SEND_SIGNAL: Final = 424
_PIDFD_OPEN: Final = 434
_MFD_CLOEXEC: Final = 1
_FICLONE: Final = 0x40049409  # `fcntl` has it only since Python 3.12.

_libc: Final = ctypes.CDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    return _system_call(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def _system_call(*words: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, words)))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def clone_file(original: int, clone: int) -> bool:
    """Give an empty file the content of another, sharing its blocks until either is written.

    Returns False if the file system cannot clone, or if the files are on different file systems.
    """
    try:
        fcntl.ioctl(clone, _FICLONE, original)
    except OSError:
        return False
    return True
