"""A private folder for one engine's socket and links.

A worker that is killed, as it is when its engine is lost, cannot remove its own folder. So each
worker keeps its folder locked, and the kernel drops that lock when the worker exits. Any worker
that makes or removes a folder also removes those that are not locked.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class ScratchFolder:
    """A new folder at `path`, which stays locked until `remove` or the worker's exit."""

    def __init__(self, server_folder: Path) -> None:
        self._parent = server_folder / "engine"
        self._parent.mkdir(mode=0o700, exist_ok=True)
        # Without this lock, another worker could remove the new folder before it is locked.
        with _locked(self._parent):
            self._remove_abandoned()
            self.path = Path(tempfile.mkdtemp(prefix="", dir=self._parent))
            self._lock_fd = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX)

    def remove(self) -> None:
        os.close(self._lock_fd)
        with suppress(OSError), _locked(self._parent):
            self._remove_abandoned()

    def _remove_abandoned(self) -> None:
        for folder in self._parent.iterdir():
            with suppress(OSError), _locked(folder, fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
