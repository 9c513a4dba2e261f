"""Guards the files of a working folder that are links, and not the release's own copies.

A *shared* file is a link to the release store's one copy of a large file, which other releases use
too. A *pinned* file is a link into the repository, because the store had no room for a copy. A
model must write to neither, and must give no answer once a pinned file has changed.
"""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from shoal.config.model import ModelSource, PinnedFile
from shoal.workers.files.audit import CHANGE_EVENTS, as_path, on_audit_events, parse_sqlite_database

_WRITING: Final = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MAX_LINKS: Final = 40  # The most symbolic links that the kernel follows in one path.


def changed_file_reason(pinned: Sequence[PinnedFile]) -> str | None:
    """Return why the worker must stop answering if a pinned file has changed, or else None."""
    for file in pinned:
        with suppress(OSError):
            now = os.stat(file.raw_path or file.path)
            identity = (now.st_dev, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)
            if identity == file.identity:
                continue
        name = os.path.basename(file.path)
        return (
            f"{name} has changed in the repository, and the release store had no room for a copy "
            "of it; reload the model"
        )
    return None


def copy_before_writing(source: ModelSource) -> None:
    """From now on, replace a shared file with a private copy before Python code changes it.

    Read-only file modes would not work: root ignores them, and any other user would be refused a
    write that succeeds in the repository. Writes by native code and child processes are not seen
    here. The release store protects other releases from those: see
    `shoal.scheduler.store.working_folders.sharing`.
    """
    if source.files.shared:
        copier = _SharedFileCopier(source)
        on_audit_events(["open"], copier.before_open)
        on_audit_events(["sqlite3.connect"], copier.before_connect)
        on_audit_events(CHANGE_EVENTS, copier.before_change)
        on_audit_events(["import"], copier.before_import)


class _SharedFileCopier:
    """Handles the audit events that come before a write to one of a release's shared files."""

    def __init__(self, source: ModelSource) -> None:
        self._paths = [os.fsdecode(path) for path in source.files.shared]
        self._pinned = {os.fsdecode(file.raw_path or file.path) for file in source.files.pinned}
        # Files are recognised by device and inode, because a model may rename them.
        self._inodes: set[tuple[int, int]] = set()
        for path in self._paths:
            with suppress(OSError):
                status = os.lstat(path)
                self._inodes.add((status.st_dev, status.st_ino))
        self._has_imported_onnx = False

    def before_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        path, _, flags = arguments
        if flags & _WRITING and not flags & os.O_EXCL:
            self._make_private(path, keep_content=not flags & os.O_TRUNC)

    def before_connect(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (database := as_path(arguments[0])) is not None:
            path, is_read_only = parse_sqlite_database(database)
            if not is_read_only:
                self._make_private(path)

    def before_change(self, event: str, arguments: tuple[Any, ...]) -> None:
        self._make_private(arguments[0])

    def before_import(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Copy the weights beside each `.onnx` file when the `onnx` package is first imported.

        That package, unlike ONNX Runtime, refuses external weights that are links of any kind.
        """
        if self._has_imported_onnx or arguments[0].partition(".")[0] != "onnx":
            return
        self._has_imported_onnx = True
        for path in map(Path, self._paths):
            # If the disk has no room, only a model that loads those weights should fail.
            with suppress(OSError):
                is_pinned = os.path.realpath(path) in self._pinned  # Then it is too large to copy.
                if not is_pinned and path.suffix != ".onnx" and any(path.parent.glob("*.onnx")):
                    self._make_private(path)

    def _make_private(self, target: object, keep_content: bool = True) -> None:
        if (given := as_path(target)) is None:
            return  # It is a descriptor, and its file was handled when it was opened.
        if (path := self._shared_file_at(given)) is None:
            return
        folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # The release's other workers may do the same.
            if self._is_shared(os.lstat(path)):
                _replace_with_copy(path, keep_content)
        finally:
            os.close(folder)

    def _shared_file_at(self, path: str) -> str | None:
        """Return the path of the shared file that `path` leads to, if it leads to one.

        Links are followed one at a time, because a shared file may itself be a link.
        """
        with suppress(OSError, ValueError):  # The operation itself will report these.
            for _ in range(_MAX_LINKS):
                status = os.lstat(path)
                if self._is_shared(status):
                    return path
                if not stat.S_ISLNK(status.st_mode):
                    break
                path = os.path.join(os.path.dirname(path), os.readlink(path))
        return None

    def _is_shared(self, status: os.stat_result) -> bool:
        # Only a private copy is writable. Its inode may be in `_inodes` all the same, if another
        # worker made the copy before this one started.
        is_private = stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IWUSR
        return not is_private and (status.st_dev, status.st_ino) in self._inodes


def _replace_with_copy(path: str, keep_content: bool) -> None:
    descriptor, copy = tempfile.mkstemp(prefix=".shoal-", dir=os.path.dirname(path) or ".")
    os.close(descriptor)
    try:
        if keep_content:
            shutil.copyfile(path, copy)
        status = os.stat(path)
        os.chmod(copy, stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
        # The store takes a new modification time to mean that the model wrote to the file.
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.rename(copy, path)
    except BaseException:
        os.unlink(copy)
        raise
