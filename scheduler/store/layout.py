"""What is in a store's folder, and how a server takes it for itself.

    FORMAT                    the version of this layout, as a decimal number
    lock                      locked by the one server that uses the store
    owner.json                that server's repositories and runtime folder
    history.json              what has served, and the rollbacks in force
    objects/SHA256            the content of one file
    releases/MODEL/ID.json    the manifest of one release
    kept/                     what models wrote that could not be put where they meant it
    run/                      working folders
    tmp/                      whatever is being written or removed

Everything is written in tmp/ and then renamed, so a server may be killed at any moment. Nothing in
run/ or tmp/ outlives the server that made it.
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
TEMPORARY_PREFIX: Final = ".shoal-"  # Of the store's own files among those of a model.
NO_ROOM: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# What a folder may hold and still count as empty: it is a new volume, or its creation was cut off.
_BEFORE_FORMAT: Final = frozenset({"lock", "FORMAT.new", "lost+found"})


class StoreInUseError(ShoalError):
    pass


class Area:
    """A place for objects and working folders. Hard links and renames stay within one area."""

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
        """Free a name at once, for something that will take a while to remove."""
        try:
            return path.rename(self.temporary_path())
        except OSError:  # Even a rename can need room. It is then removed where it is.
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


class StoreFolder(Area):
    """The store's own folder, locked until `unlock`. Raises `ShoalError` or `OSError`."""

    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        super().__init__(path.resolve())
        self.releases = self.path / "releases"
        self.kept = self.path / "kept"
        self.history = self.path / "history.json"
        self.owner = self.path / "owner.json"
        self._lock = self._take()

    def restore(self) -> None:
        """Make the folder again, if somebody has deleted it under the running server."""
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

    def _take(self) -> int:
        is_new = not check_format(self.path)
        if self.path.stat().st_uid != os.geteuid():
            # Its owner could replace the code that workers run.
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
    """True for a store that this version can use, and false for an empty folder."""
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
    """Returns the descriptor that holds the lock."""
    # A file, because NFS does not share a lock on a folder between machines.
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
    """Returns the folders that are left in it."""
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
