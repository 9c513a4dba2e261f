"""Unpacks each environment's archive once, for all of the server's workers that need it.

    FOLDER/KEY/          every worker that runs in it holds a shared lock on this, until it exits
    FOLDER/KEY/lock      held by the one worker that may unpack
    FOLDER/KEY/partial/  being written or removed, or left by a worker that was killed
    FOLDER/KEY/ready/    always complete, because it gets and loses this name by renaming

The kernel drops a dead worker's locks, so any worker may be killed at any moment.
"""

import fcntl
import logging
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from shoal.errors import ShoalError
from shoal.workers.environments.archive import extract

logger = logging.getLogger(__name__)


def is_unpacked(path: Path) -> bool:
    """Whether `path` is a folder rather than an archive. Raises `ShoalError` if it is neither."""
    if not (path.is_dir() or path.is_file()):
        raise ShoalError("there is no such folder or archive")
    return path.is_dir()


def unpacked(archive: Path, folder: Path, digest: str = "") -> Path:
    """Return the folder of the unpacked archive, which is kept while this process lives.

    Each release has its own path to the archive. Releases that give the same `digest` share one
    unpacked copy.
    """
    make_private(folder)
    with archive.open("rb") as file:
        status = os.fstat(file.fileno())
        identity = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
        entry = folder / (digest[:32] or identity)
        entry.mkdir(exist_ok=True)
        use = os.open(entry, os.O_RDONLY)
        os.set_inheritable(use, True)  # The lock must outlast the exec.
        fcntl.flock(use, fcntl.LOCK_SH)
        with (entry / "lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (entry / "ready").exists():
                _remove_unused(folder)
                logger.info("unpacking %s into %s", archive, entry)
                _unpack(file, entry)
    return _unwrapped(entry / "ready")


def make_private(folder: Path) -> None:
    """Create the folder if need be. Raise `ShoalError` unless only this user can enter it."""
    hint = "name another with --environment-dir"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ShoalError(f"cannot make a folder to unpack it ({error.strerror}); {hint}") from None
    status = folder.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise ShoalError(f"the folder to unpack it in is not private to this user; {hint}")


def _unpack(file: BinaryIO, entry: Path) -> None:
    partial = entry / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        extract(file, partial)
        partial.rename(entry / "ready")
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_unused(folder: Path) -> None:
    """Empty the entries that no worker uses. Each folder stays: a worker may await its lock."""
    for entry in folder.iterdir():
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry / "partial", ignore_errors=True)
                shutil.rmtree((entry / "ready").rename(entry / "partial"), ignore_errors=True)
        finally:
            os.close(descriptor)


def _unwrapped(root: Path) -> Path:
    """Find the environment's root: conda-pack archives its contents, but `tar` often its folder."""
    entries = list(root.iterdir())
    return entries[0] if len(entries) == 1 and (entries[0] / "bin").is_dir() else root
