"""The layout of a store's folder, its lock, and the file operations that keep it consistent.

    FORMAT                    the version of this layout, as a decimal number
    lock                      locked by the one server that uses the store
    owner.json                that server's repositories and runtime folder
    history.json              the releases that have served, and the rollbacks in force
    objects/SHA256            the content of one file
    releases/MODEL/ID.json    the manifest of one release
    kept/                     files that models wrote and that could not be written back
    run/                      working folders
    tmp/                      whatever is being written or removed

Everything is written in tmp/ and then renamed, so a server may be killed at any moment. run/ and
tmp/ are emptied at exit, and again at the next start.
"""

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from shoal.errors import ShoalError

FORMAT: Final = 1
# Begins the names of the store's own files where they lie among a model's files.
TEMPORARY_PREFIX: Final = ".shoal-"
NO_ROOM: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # The errors that mean a full disk.

# A folder with only these entries counts as empty. It is a new volume, or a store whose creation
# was interrupted.
_BEFORE_FORMAT: Final = frozenset({"lock", "FORMAT.new", "lost+found"})


class StoreInUseError(ShoalError):
    """Another server has locked the store."""


class StoreArea:
    """A folder for objects and working folders. Hard links and renames stay within one area.

    A server has two: the store's own folder, and a *spare* area in the runtime folder for when the
    store's disk is full.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.objects = path / "objects"
        self.run = path / "run"
        self.tmp = path / "tmp"

    def create(self) -> None:
        for folder in (self.path, self.objects, self.run, self.tmp):
            folder.mkdir(mode=0o700, exist_ok=True)

    def temporary_path(self) -> Path:
        return self.tmp / secrets.token_hex(8)

    def set_aside(self, path: Path) -> Path:
        """Move something into tmp/ to free its name before a slow removal. Returns its path."""
        try:
            return path.rename(self.temporary_path())
        # Even a rename can fail on a full disk. The caller then removes it in place.
        except OSError:
            return path

    def write(self, path: Path, content: bytes, durable: bool = False) -> None:
        """Replace a file whole, or not at all. If `durable`, it also survives a power cut."""
        temporary = self.temporary_path()
        try:
            _write(temporary, content, durable)
            temporary.rename(path)
        except OSError:
            temporary.unlink(missing_ok=True)
            raise
        if durable:
            sync_folder(path.parent)


class StoreFolder(StoreArea):
    """The store's own folder, locked until `unlock`. Raises `ShoalError` or `OSError`."""

    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        super().__init__(path.resolve())
        self.releases = self.path / "releases"
        self.kept = self.path / "kept"
        self.history = self.path / "history.json"
        self.owner = self.path / "owner.json"
        self._lock = self._check_and_lock()

    def restore(self) -> None:
        """Recreate the folder, if somebody has deleted it under the running server."""
        if not (self.path / "FORMAT").exists():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._write_format()
            self.unlock()
            self._lock = lock_store(self.path)
        self._create_all()

    def unlock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1

    def _check_and_lock(self) -> int:
        is_new = not check_format(self.path)
        if self.path.stat().st_uid != os.geteuid():
            # That user could replace the code that workers run.
            raise PermissionError(errno.EPERM, "it belongs to another user")
        self.path.chmod(0o700)
        lock = lock_store(self.path)
        try:
            if is_new:
                self._write_format()
            self._create_all()
        except OSError:
            os.close(lock)
            raise
        return lock

    def _create_all(self) -> None:
        self.create()
        self.releases.mkdir(mode=0o700, exist_ok=True)

    def _write_format(self) -> None:
        _write(self.path / "FORMAT.new", b"%d\n" % FORMAT, durable=True)
        (self.path / "FORMAT.new").rename(self.path / "FORMAT")


def check_format(path: Path) -> bool:
    """Return True for a store that this version can use, and False for an empty folder.

    Raises `ShoalError` for anything else.
    """
    names = {entry.name for entry in path.iterdir()}
    if names <= _BEFORE_FORMAT:
        return False
    written = b""
    if "FORMAT" in names:
        with (path / "FORMAT").open("rb") as file:
            written = file.read(16).strip()
    if not written.isdigit():
        raise ShoalError(
            f"{path} is not empty, and is not a release store; "
            "give --release-dir a new or empty folder"
        )
    if int(written) != FORMAT:
        raise ShoalError(
            f"the release store {path} has format {int(written)}, and this version of Shoal reads "
            f"format {FORMAT}; run the version that wrote it, or give --release-dir another folder"
        )
    return True


def lock_store(path: Path) -> int:
    """Lock a store, and return the descriptor that holds the lock. Raises `StoreInUseError`."""
    # The lock is on a file, because NFS does not share a lock on a folder between machines.
    descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise StoreInUseError(
                f"another server is using the release store {path}; "
                "stop it, or give this one another --release-dir"
            ) from None
        raise
    return descriptor


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path | str, keep_going: Callable[[], bool] = lambda: True) -> None:
    """Remove a file or a tree, as far as possible, without following any link.

    Unlike `shutil.rmtree`, it can be stopped, and it removes folders that a model made read-only.
    """
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
    except OSError:
        return
    waiting, emptied = [str(path)], []
    while waiting and keep_going():
        folder = waiting.pop()
        emptied.append(folder)
        with suppress(OSError):
            waiting += _remove_files(folder)
    for folder in reversed(emptied):
        with suppress(OSError):
            os.rmdir(folder)


def _remove_files(folder: str) -> list[str]:
    """Remove the files and links in a folder, and return its subfolders."""
    os.chmod(folder, 0o700)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    folders = []
    try:
        for name in os.listdir(descriptor):
            try:
                os.unlink(name, dir_fd=descriptor)
            except IsADirectoryError:
                folders.append(f"{folder}/{name}")
            except OSError:
                continue
    finally:
        os.close(descriptor)
    return folders


def _write(path: Path, content: bytes, durable: bool) -> None:
    with path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
