"""Tests whether the system lets this process create shared memory, for the server's readiness."""

import errno
import mmap
import os
import tempfile
from typing import Final

from shoal.ipc.shm.blocks import MIN_SEGMENT_BYTES

SHM_FOLDER: Final = "/dev/shm"


def allocation_error(folder: str = SHM_FOLDER) -> str | None:
    """Create a file like the smallest segment, and drop it. Return why that failed, if it did.

    A full folder is not reported here. Only the scheduler knows whether the server filled it.
    """
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, MIN_SEGMENT_BYTES)
            # The copy stands for the second, read-only descriptor that a real segment needs.
            with os.fdopen(os.dup(file.fileno()), "rb", buffering=0):
                mmap.mmap(file.fileno(), MIN_SEGMENT_BYTES).close()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            return f"cannot allocate shared memory in {folder}: {error.strerror}"
    except MemoryError:
        return f"cannot allocate shared memory in {folder}: out of memory"
    return None
