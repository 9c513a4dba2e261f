"""Remembers which real files were written by models through their links. These are *outputs*.

Suppose that a model has a link `logs -> /var/log/m`. The target of a link is part of the release,
so each log line that is written back would look like a change to the model, and every poll would
reload it. Outputs are therefore left out of listings. The model's next working folder gets a link
to the real file instead of a copy.

A file stops being an output as soon as something other than a model changes it. The record is kept
only in memory.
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
from shoal.scheduler.store.files.listing import is_within, with_parents
from shoal.scheduler.store.files.settling import is_open_for_writing
from shoal.scheduler.store.write_back.tracker import SizeAndTime, size_and_time

MAX_OUTPUTS: Final = 500_000  # Beyond this, the oldest count as ordinary files again.
# SQLite resolves the link to a database, and so puts these beside the real file.
_SQLITE_SUFFIX: Final = re.compile(r"-(wal|shm|journal)$")


class _OutputRecord(Struct, gc=False):
    """A real file as it was when a model last wrote it."""

    inode: int
    size_and_time: SizeAndTime
    writer: Path  # The working folder that the file came from.


class OutputRegistry:
    """The outputs of all models. Safe from any thread, and never waits for a copy to finish."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[str, _OutputRecord] = {}
        # For each model, the targets of the links that it has written through.
        self._targets: dict[str, set[str]] = defaultdict(set)
        # For each real file, the links to it in working folders.
        self._links: dict[str, set[str]] = {}
        self._being_written: str | None = None

    def is_output(self, model: str, path: str) -> bool:
        """Whether a scan of `model` should leave out this real file.

        Another model's output is left out only if it is in a linked folder that this model writes
        to as well. So models can share a folder of logs, and one can still publish weights for
        another.
        """
        if not self._targets.get(model):
            return False
        with self._lock:
            if self._targets[model].isdisjoint(with_parents(path)):
                return False
            if self._being_written and is_within(path, self._being_written):
                return True
            database = _SQLITE_SUFFIX.sub("", path)
            return self._is_still_output(path) or (
                database in self._links and self._is_still_output(database)
            )

    def writer_of(self, real: str) -> Path | None:
        """The working folder that a real file came from, if nothing else has changed it since."""
        path = _resolved(real)
        with self._lock:
            return self._files[path].writer if self._is_still_output(path) else None

    @contextmanager
    def writing(self, model: str, target: str, real: str) -> Iterator[None]:
        """Hide `real` from scans while it is being written back, until `note` has recorded it.

        `target` is the target of the model's link that the write went through.
        """
        with self._lock:
            self._targets[model].add(_resolved(target))
            self._being_written = _resolved(real)
        try:
            yield
        finally:
            self._being_written = None

    def note(self, real: str, writer: Path) -> None:
        """Record a file, or all in a folder, that has just been written back from `writer`."""
        waiting = [_resolved(real)]
        for path in waiting:  # The list grows as folders are opened.
            with suppress(OSError):
                if os.path.isdir(path) and not os.path.islink(path):
                    waiting += (f"{path}/{name}" for name in os.listdir(path))
                    continue
                status = os.lstat(path)
                with self._lock:
                    self._files.pop(path, None)
                    self._files[path] = _OutputRecord(status.st_ino, size_and_time(status), writer)
                    if len(self._files) > MAX_OUTPUTS:
                        del self._files[next(iter(self._files))]

    def forget(self, real: str) -> None:
        with self._lock:
            self._files.pop(_resolved(real), None)

    def add_links(self, root: Path, paths: list[str]) -> None:
        """Record that the working folder `root` has links to these real files."""
        with self._lock:
            for path in paths:
                self._links.setdefault(path, set()).add(f"{root}{path}")

    def remove_links(self, root: Path, paths: list[str]) -> None:
        for path in paths:
            with self._lock:
                # Take note of the model's last writes now. Once the link is forgotten, they would
                # look like someone else's.
                self._is_still_output(path)
                self._links.get(path, set()).discard(f"{root}{path}")
                if not self._links.get(path):
                    self._links.pop(path, None)

    def _is_still_output(self, path: str) -> bool:
        """Whether only models have written to an output. If not, it is forgotten.

        A change is put down to a model if a worker has marked one of the links to the file as
        written through, or if there is such a link and the file is still open for writing.
        """
        if (output := self._files.get(path)) is None:
            return False
        with suppress(OSError):
            status = os.lstat(path)
            current, links = size_and_time(status), self._links.get(path, ())
            if status.st_ino == output.inode:
                if current == output.size_and_time or any(map(was_written_through, links)):
                    output.size_and_time = current
                    return True
                # The writer may be a model's native code, which marks no link.
                if links and is_open_for_writing(path):
                    return True
        del self._files[path]
        return False


def _resolved(real: str) -> str:
    """Resolve the folders of a path but not its last part, which is how a listing names files."""
    folder, name = os.path.split(real)
    return os.path.join(os.path.realpath(folder), name)
