"""Takes the names off an engine's semaphores, so that the kernel frees them with their last user.

Python's `multiprocessing` leaves that to a helper process, which is killed along with the engine.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

_FOLDER: Final = Path("/dev/shm")
# Whoever made one has it mapped under a temporary name, so only the inode tells which it is.
_MAPPED_INODE: Final = re.compile(rb" (\d+) +/dev/shm/sem\.")


def unlink_semaphores(pids: Iterable[int]) -> None:
    inodes: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            inodes.update(map(int, _MAPPED_INODE.findall(Path(f"/proc/{pid}/maps").read_bytes())))
    for path in _FOLDER.glob("sem.mp-*"):
        with suppress(OSError):
            if path.lstat().st_ino in inodes:
                path.unlink()
