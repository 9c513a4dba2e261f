"""Whether this process can make a segment of shared memory, apart from the server's budget."""

import errno
import mmap
import os
import tempfile
from typing import Final

from shoal.ipc.shm.blocks import MIN_SEGMENT_BYTES

FOLDER: Final = "/dev/shm"


def allocation_error(folder: str = FOLDER) -> str | None:
    """Make a segment of the smallest size and drop it. Returns why that failed, if it did.

    A full folder is not reported: only the scheduler can tell that from a budget that is used up.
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
