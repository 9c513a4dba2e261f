"""Remembers which real files hold what models wrote through their links.

These *outputs* are not part of a model's release, or a model that writes a log would be reloaded by
every poll. The next working folder has a link to the real file instead of a copy. A file stops
being an output as soon as something else changes it.
"""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from msgspec import Struct

from shoal.ipc.sibling_links import was_written_through
from shoal.scheduler.store.listing import is_within, with_parents
from shoal.scheduler.store.settling import is_open_for_writing

MAX_OUTPUTS: Final = 500_000  # Beyond this, the oldest count as ordinary files again.
# SQLite resolves the link to a database, and so puts these beside the real file.
_SQLITE_SUFFIX: Final = re.compile(r"-(wal|shm|journal)$")


class _Output(Struct, gc=False):
    inode: int
    version: tuple[int, int]  # Its size and modification time.
    writer: Path  # A working folder.


class Outputs:
    """Safe from any thread. It waits for no copy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[str, _Output] = {}
        self._targets: dict[str, set[str]] = defaultdict(set)  # Of the links each model wrote to.
        self._links: dict[str, set[str]] = {}  # For a real file, those in working folders.
        self._being_written = ""

    def is_output(self, model: str, path: str) -> bool:
        """Another model's output counts only in a linked folder that this model writes to as well.

        So models can share a folder of logs, and one can still publish weights for another.
        """
        if not self._targets.get(model):
            return False
        with self._lock:
            if self._targets[model].isdisjoint(with_parents(path)):
                return False
            if self._being_written and is_within(path, self._being_written):
                return True
            database = _SQLITE_SUFFIX.sub("", path)
            return self._check(path) or (database in self._links and self._check(database))

    def writer_of(self, real: str) -> Path | None:
        """The working folder that a real file came from, if nothing else has changed it since."""
        path = _resolved(real)
        with self._lock:
            return self._files[path].writer if self._check(path) else None

    @contextmanager
    def writing(self, model: str, target: str, real: str) -> Iterator[None]:
        """Hides `real` from scans until it can be noted. `target` is that of the model's link."""
        with self._lock:
            self._targets[model].add(_resolved(target))
            self._being_written = _resolved(real)
        try:
            yield
        finally:
            self._being_written = ""

    def note(self, real: str, writer: Path) -> None:
        """This file, or everything in this folder, has just come from a working folder."""
        waiting = [_resolved(real)]
        for path in waiting:  # Grows as it goes.
            with suppress(OSError):
                if os.path.isdir(path) and not os.path.islink(path):
                    waiting += (f"{path}/{name}" for name in os.listdir(path))
                    continue
                status = os.lstat(path)
                with self._lock:
                    self._files.pop(path, None)
                    version = status.st_size, status.st_mtime_ns
                    self._files[path] = _Output(status.st_ino, version, writer)
                    if len(self._files) > MAX_OUTPUTS:
                        del self._files[next(iter(self._files))]

    def forget(self, real: str) -> None:
        with self._lock:
            self._files.pop(_resolved(real), None)

    def add_links(self, root: Path, paths: list[str]) -> None:
        """A working folder has links to these real files."""
        with self._lock:
            for path in paths:
                self._links.setdefault(path, set()).add(f"{root}{path}")

    def remove_links(self, root: Path, paths: list[str]) -> None:
        for path in paths:
            with self._lock:
                self._check(path)  # Its last writes, while the link can still account for them.
                self._links.get(path, set()).discard(f"{root}{path}")
                if not self._links.get(path):
                    self._links.pop(path, None)

    def _check(self, path: str) -> bool:
        """Whether only models have written to it. If not, it is forgotten."""
        if (output := self._files.get(path)) is None:
            return False
        with suppress(OSError):
            status = os.lstat(path)
            version, links = (status.st_size, status.st_mtime_ns), self._links.get(path, ())
            if status.st_ino == output.inode:
                if version == output.version or any(map(was_written_through, links)):
                    output.version = version
                    return True
                if links and is_open_for_writing(path):  # Perhaps by a model's native code.
                    return True
        del self._files[path]
        return False


def _resolved(real: str) -> str:
    """As a listing names it."""
    folder, name = os.path.split(real)
    return os.path.join(os.path.realpath(folder), name)
