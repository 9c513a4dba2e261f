"""Finds what a model has written in its working folder that was meant for the real file system.

Two kinds of place in a working folder are outside the model's own folder: the folders above it,
and the copies of what its links lead to. `Outside` lists them. It is also saved in the working
folder, so that the next server can finish the job if this one is killed.
"""

import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from shoal.scheduler.store.moving import TEMPORARY_PREFIX, copy_into_place
from shoal.scheduler.store.settling import COARSE_TICK_NS, TICK_NS, is_open_for_writing

RECORD: Final = f"{TEMPORARY_PREFIX}outside.json"
_MAX_OWN_ENTRIES: Final = 2_000  # That are looked at to find a model's writes to its own folder.

Version = tuple[int, int]  # A file's size and modification time.


class Folder(Struct):
    original: str
    own: set[str]  # The entries that belong to the release, or that have been copied out.
    is_linked: bool  # Whether a snapshot of the model would find a new entry of the real folder.
    followed: set[str] = set()  # The entries that are, or have been, links to the real ones.
    clean_mtime_ns: int = 0  # While it has this time, it has nothing new.


class File(Struct, gc=False):
    """A file that is both in the working folder and outside, and its versions when last equal."""

    original: str
    copy: Version
    real: Version
    is_linked: bool = True  # As for its folder.


class Write(Struct, frozen=True):
    path: str  # In the working folder, without its prefix.
    real: str
    replaces: bool  # Whether the model had what is at `real` now, and wrote this in its place.
    is_linked: bool


class Outside(Struct):
    """Paths are without the working folder's prefix."""

    model: str
    own_folders: list[str]
    built_ns: int
    folders: dict[str, Folder] = {}
    files: dict[str, File] = {}
    new: dict[str, float | None] = {}  # What the model created, and since when that has been gone.

    def save(self, root: Path) -> None:
        # msgspec's own JSON cannot hold a file's name that is not UTF-8.
        (root / RECORD).write_text(json.dumps(msgspec.to_builtins(self)))

    @classmethod
    def read(cls, root: Path) -> "Outside | None":
        try:
            return msgspec.convert(json.loads((root / RECORD).read_bytes()), cls)
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def writes(self, root: Path) -> list[Write]:
        """What is new, or has changed, since it was last copied."""
        found: list[Write] = []
        for path, folder in self.folders.items():
            with suppress(OSError):
                found += _new_entries(f"{root}{path}", path, folder)
        for path, file in self.files.items():
            with suppress(OSError):
                status = os.lstat(f"{root}{path}")
                is_same = version_of(status) == file.copy
                if not (is_same or _is_link_to(f"{root}{path}", file.original)):
                    found.append(Write(path, file.original, is_as_copied(file), file.is_linked))
        return found

    def note_copied(
        self, write: Write, status: os.stat_result, copied_ns: int, is_new: bool
    ) -> None:
        """`status` and `copied_ns` are from before the copy. `is_new` if it replaced nothing."""
        parent, name = os.path.split(write.path)
        is_new = is_new or write.path in self.new
        if stat.S_ISDIR(status.st_mode):
            self.folders[write.path] = Folder(write.real, set(), write.is_linked and not is_new)
        else:
            real = version_of(os.lstat(write.real))
            # A further write within the same tick of the clock would not show, so assume one.
            tick_ns = TICK_NS if status.st_mtime_ns % 10**9 else COARSE_TICK_NS
            copy = version_of(status) if copied_ns - status.st_ctime_ns > tick_ns else (-1, -1)
            self.files[write.path] = File(write.real, copy, real, write.is_linked)
        if parent in self.folders:
            self.folders[parent].own.add(name)
        if is_new:
            self.new[write.path] = None

    def forget(self, path: str) -> None:
        parent, name = os.path.split(path)
        for known in (self.new, self.files, self.folders):
            known.pop(path, None)
        if parent in self.folders:
            self.folders[parent].own.discard(name)
            self.folders[parent].clean_mtime_ns = 0

    def own_writes(self, root: Path) -> Iterator[str]:
        """The files that the model has written in its own folder, relative to that."""
        waiting = [(f"{root}{path}", "") for path in self.own_folders]
        count = 0
        for folder, prefix in waiting:  # Grows as it goes.
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if (count := count + 1) > _MAX_OWN_ENTRIES:
                        return
                    if entry.name == "__pycache__" or entry.is_symlink():
                        continue
                    if entry.is_dir():
                        waiting.append((entry.path, f"{prefix}{entry.name}/"))
                    elif self._is_written(entry.stat()):
                        yield prefix + entry.name

    def _is_written(self, status: os.stat_result) -> bool:
        """A file of the release has its original's time, which may even be in the future."""
        return self.built_ns <= status.st_mtime_ns <= status.st_ctime_ns


def version_of(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns


def is_as_copied(file: File) -> bool:
    """Whether nothing else has changed the real file, or is about to."""
    with suppress(OSError):
        is_same = version_of(os.lstat(file.original)) == file.real
        return is_same and not is_open_for_writing(file.original)
    return False


def _is_newer(path: str, real: str) -> bool:
    with suppress(OSError):
        return os.lstat(path).st_ctime_ns >= os.lstat(real).st_mtime_ns
    return False


def _is_link_to(path: str, real: str) -> bool:
    """As a pinned file is."""
    return os.path.islink(path) and os.path.realpath(path) == os.path.realpath(real)


def _new_entries(place: str, path: str, folder: Folder) -> list[Write]:
    mtime_ns = os.stat(place).st_mtime_ns
    if mtime_ns == folder.clean_mtime_ns:
        return []
    is_settled = time.time_ns() - mtime_ns > COARSE_TICK_NS  # So that the next change shows.
    prefix, targets = f"{folder.original.rstrip('/')}/", _link_targets(place, folder.own)
    links = {name for name, target in targets.items() if target == prefix + name}
    folder.followed |= links
    found = []
    for name in targets.keys() - links:
        target = targets[name]
        # Renaming a link, as in rotating a log, renames no real file. So the new name gets a copy,
        # before a new file under the old name replaces the original.
        old_name = target.removeprefix(prefix) if target.startswith(prefix) else ""
        if old_name in folder.followed and old_name not in links and os.path.isfile(target):
            copy_into_place(os.path.realpath(target), f"{place}/{name}")
        replaces = name in folder.followed and _is_newer(f"{place}/{name}", prefix + name)
        found.append(Write(os.path.join(path, name), prefix + name, replaces, folder.is_linked))
    folder.clean_mtime_ns = mtime_ns if is_settled and not found else 0
    return found


def _link_targets(place: str, own: set[str]) -> dict[str, str]:
    """For each entry that may hold a model's data: its target, which is empty if it is no link."""
    targets = {}
    with os.scandir(place) as entries:
        for entry in entries:
            name = entry.name
            if name in own or name == "__pycache__" or name.startswith(TEMPORARY_PREFIX):
                continue
            with suppress(OSError):  # It has just been removed.
                if entry.is_symlink():
                    targets[name] = os.readlink(entry)
                elif entry.is_file() or entry.is_dir():
                    targets[name] = ""
    return targets
