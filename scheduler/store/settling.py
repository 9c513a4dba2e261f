"""Waits until files that were just written can be trusted to show their next change.

A file system's clock moves in ticks, and a second write in the same tick leaves a file's stamp as
it was. Once its ctime is older than a tick, any further write shows.
"""

import fcntl
import heapq
import os
import signal
import time
from collections.abc import Mapping
from typing import Final

from shoal.scheduler.store.listing import Stamp

TICK_NS: Final = 50 * 10**6
COARSE_TICK_NS: Final = 2 * 10**9 + TICK_NS  # For file systems that keep only whole seconds.
# A program that still has a file open may only be waiting for the network.
OPEN_FILE_NS: Final = 2 * 10**9
_MAX_FILES_ASKED: Final = 256  # The newest, about whether they are open.


def time_to_settle_ns(files: Mapping[str, Stamp]) -> int:
    """Never more than `COARSE_TICK_NS`, even if the files' times are in the future."""
    now_ns, longest_ns = time.time_ns(), 0
    for path in heapq.nlargest(_MAX_FILES_ASKED, files, key=lambda path: files[path].ctime_ns):
        ctime_ns = files[path].ctime_ns
        age_ns = max(now_ns - ctime_ns, 0)
        quiet_ns = TICK_NS if ctime_ns % 10**9 else COARSE_TICK_NS
        if max(age_ns, quiet_ns) < OPEN_FILE_NS and is_open_for_writing(path):
            quiet_ns = OPEN_FILE_NS
        longest_ns = max(longest_ns, quiet_ns - age_ns)
    return longest_ns


def is_open_for_writing(path: str) -> bool:
    """The kernel refuses a read lease on such a file. False if it will not say."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # A writer that comes during the lease sends a signal. The default, SIGIO, would end this
        # process, and SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False
