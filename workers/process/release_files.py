"""Guards the files of a working folder that are not the release's own copies.

A *shared* file is a link to the release store's one copy of a large file, which other releases use
too. A *pinned* file is a link into the repository, because the store had no room for it. A model
must write to neither, and must give no answer once a pinned file has changed.
"""

import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote, urlsplit

from shoal.config.model import ModelSource, PinnedFile

_WRITING: Final = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MAX_LINKS: Final = 40  # As in the kernel.
# Audit events that change the file in their first argument.
_CHANGES: Final = (
    "os.chmod",
    "os.chown",
    "os.removexattr",
    "os.setxattr",
    "os.truncate",
    "os.utime",
)


def changed_file_reason(pinned: Sequence[PinnedFile]) -> str | None:
    """Why the worker must stop answering, if a pinned file is not as it was when it was read."""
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
    """From now on, when Python code is about to change a shared file, it gets a private copy.

    File modes will not do: root ignores them, and any other user would be refused a write that
    works in the repository. Native code and child processes raise no audit events. The release
    store protects other releases from them: see `shoal.scheduler.store.sharing`.
    """
    if source.files.shared:
        sys.addaudithook(_CopyOnWrite(source).audit)


class _CopyOnWrite:
    def __init__(self, source: ModelSource) -> None:
        self._paths = [os.fsdecode(path) for path in source.files.shared]
        self._pinned = {os.fsdecode(file.raw_path or file.path) for file in source.files.pinned}
        self._inodes: set[tuple[int, int]] = set()  # Not paths, which a model may rename.
        for path in self._paths:
            with suppress(OSError):
                status = os.lstat(path)
                self._inodes.add((status.st_dev, status.st_ino))
        self._handlers: dict[str, Callable[[tuple[Any, ...]], None]] = {
            "open": self._opening,
            "sqlite3.connect": self._connecting,
            "import": self._importing,
            **dict.fromkeys(_CHANGES, lambda arguments: self._make_private(arguments[0])),
        }

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers:  # This runs for every event in the process, even `id()`.
            self._handlers[event](arguments)

    def _opening(self, arguments: tuple[Any, ...]) -> None:
        path, _, flags = arguments
        if flags & _WRITING and not flags & os.O_EXCL:
            self._make_private(path, keep_content=not flags & os.O_TRUNC)

    def _connecting(self, arguments: tuple[Any, ...]) -> None:
        database = arguments[0]
        if isinstance(database, str) and database.startswith("file:"):
            address = urlsplit(database)
            if {"mode=ro", "immutable=1"}.intersection(address.query.split("&")):
                return
            database = unquote(address.path)
        self._make_private(database)

    def _importing(self, arguments: tuple[Any, ...]) -> None:
        """The `onnx` package, unlike ONNX Runtime, refuses weights that are links of any kind."""
        if arguments[0].partition(".")[0] != "onnx":
            return
        self._handlers["import"] = lambda arguments: None
        for path in map(Path, self._paths):
            with suppress(OSError):  # With no room, only a model that loads those weights fails.
                is_pinned = os.path.realpath(path) in self._pinned  # So too large to copy.
                if not is_pinned and path.suffix != ".onnx" and any(path.parent.glob("*.onnx")):
                    self._make_private(path)

    def _make_private(self, target: object, keep_content: bool = True) -> None:
        if not isinstance(target, str | bytes | os.PathLike):
            return  # A descriptor, which was dealt with when it was opened.
        if (path := self._shared_file_at(os.fsdecode(target))) is None:
            return
        folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # The release's other workers may do the same.
            if self._is_shared(os.lstat(path)):
                _replace_with_copy(path, keep_content)
        finally:
            os.close(folder)

    def _shared_file_at(self, path: str) -> str | None:
        """Follows links one at a time, because a shared file may itself be one."""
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
        # A private copy is writable. Its inode is listed if another worker made it before this one
        # started.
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
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))  # A new time means a write.
        os.rename(copy, path)
    except BaseException:
        os.unlink(copy)
        raise
