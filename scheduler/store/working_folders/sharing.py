"""Decides whether a working folder may hard-link to a large object, or needs a copy of its own.

Objects are read-only, but that does not stop root. A model's native code or child program could
then write through its link, and change the answers of every release that links to the same object.
So where the file's mode is no protection, a release that has code of its own shares no object with
another.
"""

import os
import threading
from collections import defaultdict
from pathlib import Path

from shoal.errors import ShoalError


class NoRoomForCopyError(ShoalError):
    """An object cannot be shared safely, and the disk has no room for a copy."""


class ObjectSharing:
    """Records which working folders link to which objects. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By inode: the working folders that link to it, and whether each may write to it.
        self._users: dict[tuple[int, int], dict[Path, bool]] = defaultdict(dict)
        self._inodes: dict[Path, set[tuple[int, int]]] = defaultdict(set)

    def claim(self, stored: Path, working_folder: Path, may_write: bool) -> bool:
        """Ask to link to an object. If this returns True, the link is recorded until `release`."""
        status = stored.stat()
        inode = status.st_dev, status.st_ino
        can_write = may_write and os.access(stored, os.W_OK, effective_ids=True)
        with self._lock:
            users = self._users[inode]
            if users and (can_write or any(users.values())):
                return False
            users[working_folder] = can_write
            self._inodes[working_folder].add(inode)
            return True

    def release(self, working_folder: Path) -> None:
        with self._lock:
            for inode in self._inodes.pop(working_folder, ()):
                del self._users[inode][working_folder]
                if not self._users[inode]:
                    del self._users[inode]
