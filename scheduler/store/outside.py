"""Finds what a model has written in its working folder that was meant for the real file system.

Two kinds of place in a working folder are outside the model's own folder: the folders above it,
and the copies of what its links lead to. `Outside` lists them. An entry there is one of these:

- A link to the real entry (`Folder.links`). Writes pass through it. When the model removes or
  replaces the link, the entry becomes a copy of the real file as that was then.
- A copy (`Outside.files`). It has been written if its bytes are not those that were last copied,
  and it may replace the real file only if that is still as it was then.
- A new entry, which replaces nothing. Once it has been copied out, it is a copy.

The list is saved in the working folder, so that the next server can finish the job if this one is
killed. Each copy is also added to a journal just before it takes effect.
"""

import hashlib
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

from shoal.scheduler.store.layout import TEMPORARY_PREFIX
from shoal.scheduler.store.listing import is_within, with_parents
from shoal.scheduler.store.moving import copy_into_place
from shoal.scheduler.store.settling import COARSE_TICK_NS, TICK_NS, is_open_for_writing

RECORD: Final = f"{TEMPORARY_PREFIX}outside.json"
_JOURNAL: Final = f"{TEMPORARY_PREFIX}outside.journal"
MAX_EARLY_BYTES: Final = 64 << 20  # A larger file is read only when its release stops.
# Of the files that look unchanged, this much is read all the same when a release stops.
_MAX_COMPARED_BYTES: Final = 1 << 30
_REREAD_BYTES_PER_S: Final = 2 << 20  # Of each file that may change without a sign.
_MAX_OWN_ENTRIES: Final = 2_000  # That are looked at to find a model's writes to its own folder.

Version = tuple[int, int]  # A file's size and modification time.
NO_VERSION: Final = (-1, -1)


class Folder(Struct):
    original: str
    own: set[str]  # The entries that belong to the release, or that have been copied out.
    # The entries that have been links to the real ones, and whether each still is.
    links: dict[str, bool] = {}
    clean_mtime_ns: int = 0  # While it has this time, it has nothing new.


class File(Struct, gc=False):
    """A file or a link that is both in the working folder and outside, as it was last copied."""

    original: str
    real: Version
    digest: str = ""  # See `digest_of`. Empty if the model has replaced a link.
    copy: Version = NO_VERSION
    inode: int = 0  # Of the copy.
    # When to read it again although it looks the same: writes to a mapping may leave no sign.
    reread_ns: int | None = None

    def note_read(self, place: str, status: os.stat_result, read_ns: int) -> None:
        """`status` and `read_ns` are from before the copy at `place` was read."""
        self.copy, self.inode, self.reread_ns = version_of(status), status.st_ino, None
        tick_ns = TICK_NS if status.st_mtime_ns % 10**9 else COARSE_TICK_NS
        is_settled = read_ns - status.st_ctime_ns > tick_ns
        if not is_settled or (stat.S_ISREG(status.st_mode) and is_open_for_writing(place)):
            self.reread_ns = read_ns + status.st_size * 10**9 // _REREAD_BYTES_PER_S


class Write(Struct, frozen=True):
    path: str  # In the working folder, without its prefix.
    real: str


class Outside(Struct):
    """Paths are without the working folder's prefix."""

    model: str
    own_folders: list[str]
    built_ns: int
    targets: dict[str, str] = {}  # What the model's links lead to, each with its original.
    outputs: list[str] = []  # The files there that were given a link in place of a copy.
    folders: dict[str, Folder] = {}
    files: dict[str, File] = {}
    new: dict[str, float | None] = {}  # What the model created, and since when that has been gone.
    is_saved: bool = False

    def save(self, root: Path) -> None:
        """Raises `OSError`, and then leaves the last record and its journal."""
        temporary = root / f"{RECORD}.new"
        # msgspec's own JSON cannot hold a file's name that is not UTF-8.
        temporary.write_text(json.dumps(msgspec.to_builtins(self)))
        temporary.rename(root / RECORD)
        (root / _JOURNAL).unlink(missing_ok=True)
        self.is_saved = True

    def journal(self, root: Path, path: str, file: File) -> None:
        """Call just before a copy gets its real name."""
        with suppress(OSError), (root / _JOURNAL).open("a") as journal:
            journal.write(f"\n{json.dumps(msgspec.to_builtins((path, file)))}")

    @classmethod
    def read(cls, root: Path) -> "Outside | None":
        try:
            outside = msgspec.convert(json.loads((root / RECORD).read_bytes()), cls)
        except (OSError, ValueError, msgspec.ValidationError):
            return None
        with suppress(OSError):
            for line in (root / _JOURNAL).read_bytes().splitlines():
                with suppress(OSError, ValueError, msgspec.ValidationError):
                    path, file = msgspec.convert(json.loads(line), tuple[str, File])
                    if version_of(os.lstat(file.original)) == file.real:
                        outside.add(path, file)
        return outside

    def target_of(self, path: str) -> str | None:
        """The real target of the model's link that leads to `path`, if one does."""
        return next((self.targets[one] for one in with_parents(path) if one in self.targets), None)

    def writes(self, root: Path, at_once: bool = False, stopped: bool = False) -> list[Write]:
        """What is new, or has changed, since it was last copied."""
        found: list[Write] = []
        for path in list(self.folders):
            with suppress(OSError):
                found += self._new_entries(root, path) if path in self.folders else ()
        left_bytes = _MAX_COMPARED_BYTES if stopped else -1
        for path, file in sorted(self.files.items(), key=lambda item: item[1].copy[0]):
            left_bytes -= max(file.copy[0], 0)
            may_differ = file.reread_ns is not None and (
                stopped or at_once or time.time_ns() >= file.reread_ns
            )
            with suppress(OSError):
                if _has_changed(f"{root}{path}", file, may_differ or left_bytes >= 0, stopped):
                    found.append(Write(path, file.original))
        for write in found:
            for link in _links_at(f"{root}{write.path}"):
                with suppress(OSError):
                    self._make_portable(root, link)
        return found

    def add(self, path: str, entry: File | Folder) -> None:
        parent, name = os.path.split(path)
        if isinstance(entry, File):
            self.files[path] = entry
        else:
            self.folders[path] = entry
        if folder := self.folders.get(parent):
            folder.own.add(name)
            if name in folder.links:
                folder.links[name] = False
        self.is_saved = False

    def forget(self, path: str) -> None:
        parent, name = os.path.split(path)
        for known in (self.new, self.files, self.folders):
            known.pop(path, None)
        if parent in self.folders:
            self.folders[parent].own.discard(name)
            self.folders[parent].clean_mtime_ns = 0
        self.is_saved = False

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

    def _new_entries(self, root: Path, path: str) -> list[Write]:
        place, folder = f"{root}{path}", self.folders[path]
        status = os.lstat(place)
        if not stat.S_ISDIR(status.st_mode):  # What has taken its place is a new entry.
            for one in [one for one in (*self.folders, *self.files) if is_within(one, path)]:
                self.forget(one)
            return [Write(path, folder.original)]
        if status.st_mtime_ns == folder.clean_mtime_ns:
            return []
        is_settled = time.time_ns() - status.st_mtime_ns > COARSE_TICK_NS  # So a change shows.
        prefix, entries = f"{folder.original.rstrip('/')}/", _entries_of(place, folder)
        linked = {name for name, target in entries.items() if target == prefix + name}
        gone = [name for name, is_link in folder.links.items() if is_link and name not in linked]
        if gone and os.lstat(place).st_mtime_ns != status.st_mtime_ns:
            return []  # A link that was being renamed may have been missed.
        for name in linked:
            if not folder.links.get(name):
                folder.links[name], self.is_saved = True, False
                self.files.pop(os.path.join(path, name), None)
                self.new.pop(os.path.join(path, name), None)
        for name in gone:
            self._link_has_gone(root, os.path.join(path, name), prefix + name, status.st_mtime_ns)
        paths = {os.path.join(path, name): prefix + name for name in entries.keys() - linked}
        found = [
            Write(one, real)
            for one, real in paths.items()
            if one not in self.files and one not in self.folders
        ]
        folder.clean_mtime_ns = status.st_mtime_ns if is_settled and not found else 0
        return found

    def _link_has_gone(self, root: Path, path: str, real: str, folder_mtime_ns: int) -> None:
        """The real file may be replaced only if it was last written before the link went."""
        parent, name = os.path.split(path)
        self.folders[parent].links[name], self.is_saved = False, False
        with suppress(OSError):
            gone_ns, status = folder_mtime_ns, os.lstat(real)
            with suppress(OSError):
                gone_ns = min(gone_ns, os.lstat(f"{root}{path}").st_ctime_ns)
            if status.st_mtime_ns <= gone_ns and not stat.S_ISDIR(status.st_mode):
                self.files[path] = File(real, version_of(status))

    def _make_portable(self, root: Path, link: str) -> None:
        """Give a link that the model made or renamed the same meaning in the real folder."""
        target = os.readlink(link)
        if is_within(target, str(root)):
            temporary = f"{os.path.dirname(link)}/{TEMPORARY_PREFIX}link"
            os.symlink(os.path.relpath(target, os.path.dirname(link)), temporary)
            os.rename(temporary, link)
        elif self._has_lost_its_link(root, target) and os.path.isfile(target):
            # Renaming a link, as in rotating a log, renames no real file. So the new name gets a
            # copy, before a new file under the old name replaces the original.
            copy_into_place(os.path.realpath(target), link, lambda _: os.readlink(link) == target)

    def _has_lost_its_link(self, root: Path, real: str) -> bool:
        if not os.path.isabs(real):
            return False
        original, name = os.path.split(real)
        for path, folder in self.folders.items():
            if folder.original == original and name in folder.links:
                place = f"{root}{path}/{name}"
                return not os.path.islink(place) or os.readlink(place) != real
        return False


def version_of(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns


def digest_of(path: str) -> str:
    """A file's SHA-256, or a link's target. Empty for anything else."""
    if os.path.islink(path):
        return f"link to {os.readlink(path)}"
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_as_copied(file: File) -> bool:
    """Whether nothing else has changed the real file, or is about to."""
    with suppress(OSError):
        is_same = version_of(os.lstat(file.original)) == file.real
        return is_same and not is_open_for_writing(file.original)
    return False


def _has_changed(place: str, file: File, read_anyway: bool, stopped: bool) -> bool:
    now_ns, status = time.time_ns(), os.lstat(place)
    if (version_of(status), status.st_ino) == (file.copy, file.inode) and not read_anyway:
        return False
    if os.path.islink(place) and os.path.realpath(place) == os.path.realpath(file.original):
        return False  # As for a pinned file.
    if status.st_size != file.copy[0] or (status.st_size > MAX_EARLY_BYTES and not stopped):
        return True
    if digest_of(place) != file.digest:
        return True
    file.note_read(place, status, now_ns)
    return False


def _links_at(place: str) -> Iterator[str]:
    """`place` if it is a link, or else the links under it."""
    if os.path.islink(place):
        yield place
        return
    for folder, folders, files in os.walk(place):
        yield from filter(os.path.islink, (f"{folder}/{name}" for name in (*folders, *files)))


def _entries_of(place: str, folder: Folder) -> dict[str, str]:
    """Those that are new or may be links to the real ones. For a link, with its target."""
    targets = {}
    with os.scandir(place) as entries:
        for entry in entries:
            name = entry.name
            is_known = name in folder.own and name not in folder.links
            if is_known or name == "__pycache__" or name.startswith(TEMPORARY_PREFIX):
                continue
            with suppress(OSError):  # It has just been removed.
                if entry.is_symlink():
                    targets[name] = os.readlink(entry)
                elif entry.is_file() or entry.is_dir():
                    targets[name] = ""
    return targets
