"""Says when a newly written file has *settled*, so that its stamp will show the next change.

A file system's clock moves in ticks, and a second write in the same tick leaves a file's stamp as
it was. Once its ctime is older than a tick, any further write changes the stamp.
"""

import fcntl
import heapq
import os
import signal
import time
from collections.abc import Mapping
from typing import Final

from shoal.scheduler.store.files.listing import Stamp

TICK_NS: Final = 50 * 10**6
COARSE_TICK_NS: Final = 2 * 10**9 + TICK_NS  # For file systems that keep only whole seconds.
# The wait for a file that is still open for writing. Its writer may be a download that has paused.
OPEN_FILE_NS: Final = 2 * 10**9
_MAX_FILES_CHECKED: Final = 256  # Only this many of the newest files are checked for being open.


def time_to_settle_ns(files: Mapping[str, Stamp]) -> int:
    """How long to wait for all files to settle. At most `COARSE_TICK_NS`, whatever their times."""
    now_ns, longest_ns = time.time_ns(), 0
    for path in heapq.nlargest(_MAX_FILES_CHECKED, files, key=lambda path: files[path].ctime_ns):
        ctime_ns = files[path].ctime_ns
        age_ns = max(now_ns - ctime_ns, 0)
        quiet_ns = TICK_NS if ctime_ns % 10**9 else COARSE_TICK_NS
        if max(age_ns, quiet_ns) < OPEN_FILE_NS and is_open_for_writing(path):
            quiet_ns = OPEN_FILE_NS
        longest_ns = max(longest_ns, quiet_ns - age_ns)
    return longest_ns


def is_open_for_writing(path: str) -> bool:
    """Whether any process has the file open for writing. False if that cannot be found out.

    This tries to take a read lease, which the kernel refuses on such a file.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # If a writer opens the file during the lease, the kernel signals this process. The default
        # signal, SIGIO, would kill it, so choose SIGURG, which is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False
