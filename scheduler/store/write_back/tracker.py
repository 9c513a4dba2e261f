"""Finds what a model has written in its working folder that was meant for the real file system.

Two kinds of place in a working folder are outside the model's own folder: the folders above it, and
the copies of what its links lead to. `WriteTracker` records them, and what they contain. Each entry
there is in one of three states:

- A **link** to the real entry (`TrackedFolder.links`). Writes pass through it, so there is nothing
  to write back. If the model removes or replaces the link, the entry is tracked as a copy from then
  on, so that what the model puts there may replace the real file.
- A **copy** (`WriteTracker.files`). It has been written if its bytes differ from those that were
  last copied. It may replace the real file only if nothing else has changed that since.
- A **new** entry, which is in neither table and may replace nothing. Once it has been written back,
  it is a copy, and is also listed in `WriteTracker.new`.

The tracker is saved in the working folder, so that the next server can finish the write-back if
this one is killed. Between two saves, each copy is added to a journal just before it takes effect.
The field names of these structs are the keys of both files.

Three names for paths recur. A `path` is an absolute path without the working folder's prefix,
`root`. Its `place` is `root + path`, which is what the model sees. Its `real` path, or `original`,
is where the entry belongs in the real file system.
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

from shoal.scheduler.store.disk.layout import TEMPORARY_PREFIX
from shoal.scheduler.store.files.listing import is_within, with_parents
from shoal.scheduler.store.files.settling import COARSE_TICK_NS, TICK_NS, is_open_for_writing
from shoal.scheduler.store.write_back.moving import copy_into_place

# The saved tracker. Once this file is gone, the working folder's write-back is over.
TRACKER_FILE: Final = f"{TEMPORARY_PREFIX}outside.json"
_JOURNAL_FILE: Final = f"{TEMPORARY_PREFIX}outside.journal"
# A larger file is neither compared nor written back until its release stops.
MAX_BYTES_WHILE_RUNNING: Final = 64 << 20
# When a release stops, even files that look unchanged are compared, up to this much in all.
_MAX_COMPARED_BYTES: Final = 1 << 30
# Limits how often a file that can change without a sign is read again.
_REREAD_BYTES_PER_S: Final = 2 << 20
# How many entries are checked for the warning about writes to the model's own folder.
_MAX_OWN_ENTRIES: Final = 2_000

SizeAndTime = tuple[int, int]  # A file's size in bytes, and its modification time in nanoseconds.
UNKNOWN_SIZE_AND_TIME: Final = (-1, -1)


class TrackedFolder(Struct):
    """A folder of the working folder that stands in for the real folder `original`."""

    original: str
    own: set[str]  # The entries that came with the release, or have been written back.
    # The entries that have been links to the real ones, and whether each still is.
    links: dict[str, bool] = {}
    # The folder's modification time when it was last found to have nothing new. While it keeps this
    # time, it need not be listed again.
    clean_mtime_ns: int = 0


class TrackedFile(Struct, gc=False):
    """A file or link that exists in both places, as each was when it was last copied."""

    original: str
    real: SizeAndTime  # The real file. A difference shows that something else has changed it.
    digest: str = ""  # See `content_id`. Empty if the model has replaced a link.
    copy: SizeAndTime = UNKNOWN_SIZE_AND_TIME  # The working folder's copy.
    inode: int = 0  # The inode of that copy.
    # When to read the copy again even if it looks the same. This is set if it could change without
    # a sign: it is open for writing, perhaps as a mapping, or was written within the current clock
    # tick.
    reread_ns: int | None = None

    def note_read(self, place: str, status: os.stat_result, read_ns: int) -> None:
        """Record that the copy at `place` was read. `status` and `read_ns` are from just before."""
        self.copy, self.inode, self.reread_ns = size_and_time(status), status.st_ino, None
        tick_ns = TICK_NS if status.st_mtime_ns % 10**9 else COARSE_TICK_NS
        is_settled = read_ns - status.st_ctime_ns > tick_ns
        if not is_settled or (stat.S_ISREG(status.st_mode) and is_open_for_writing(place)):
            self.reread_ns = read_ns + status.st_size * 10**9 // _REREAD_BYTES_PER_S


class PendingWrite(Struct, frozen=True):
    """A new or changed entry that has yet to be written back."""

    path: str  # Its path in the working folder, without the prefix.
    real: str  # Where it belongs.


class WriteTracker(Struct):
    """What one working folder has outside the model's own folder. It is not thread-safe.

    `working_folders.builder` fills it in, and `WriteBack` keeps it up to date.
    """

    model: str
    own_folders: list[str]  # The model's folder, and any version folders that are links.
    built_ns: int  # When the working folder was built.
    targets: dict[str, str] = {}  # The targets of the model's links, each with its real path.
    outputs: list[str] = []  # The files under those that got a link in place of a copy.
    folders: dict[str, TrackedFolder] = {}
    files: dict[str, TrackedFile] = {}
    # The entries that the model created and that have been written back. The value is None while
    # the entry exists, and then the monotonic time at which it was first missed.
    new: dict[str, float | None] = {}
    is_saved: bool = False  # Whether the saved tracker is up to date.

    def save(self, root: Path) -> None:
        """Save the tracker and empty the journal. Raises `OSError`, leaving both as they were."""
        temporary = root / f"{TRACKER_FILE}.new"
        # msgspec's own JSON cannot hold a file's name that is not UTF-8.
        temporary.write_text(json.dumps(msgspec.to_builtins(self)))
        temporary.rename(root / TRACKER_FILE)
        (root / _JOURNAL_FILE).unlink(missing_ok=True)
        self.is_saved = True

    def journal(self, root: Path, path: str, file: TrackedFile) -> None:
        """Record a copy that is about to be renamed to its real name.

        If the server were killed between that rename and the next `save`, the next server would
        otherwise take the real file for someone else's, and report a conflict.
        """
        with suppress(OSError), (root / _JOURNAL_FILE).open("a") as journal:
            journal.write(f"\n{json.dumps(msgspec.to_builtins((path, file)))}")

    @classmethod
    def read(cls, root: Path) -> "WriteTracker | None":
        """Load the tracker that an earlier server saved. None if there is none that can be read."""
        try:
            tracker = msgspec.convert(json.loads((root / TRACKER_FILE).read_bytes()), cls)
        except (OSError, ValueError, msgspec.ValidationError):
            return None
        with suppress(OSError):
            for line in (root / _JOURNAL_FILE).read_bytes().splitlines():
                with suppress(OSError, ValueError, msgspec.ValidationError):
                    path, file = msgspec.convert(json.loads(line), tuple[str, TrackedFile])
                    # Otherwise the rename did not happen, or a later one followed it.
                    if size_and_time(os.lstat(file.original)) == file.real:
                        tracker.add(path, file)
        return tracker

    def target_of(self, path: str) -> str | None:
        """The real target of the model's link that leads to `path`, if one does."""
        return next((self.targets[one] for one in with_parents(path) if one in self.targets), None)

    def find_writes(
        self, root: Path, at_once: bool = False, stopped: bool = False
    ) -> list[PendingWrite]:
        """Find the entries that are new, or have changed since they were last copied.

        With `at_once`, the files that can change without a sign are read now, even if they are not
        yet due. With `stopped`, so are those that look unchanged, smallest first.

        The search also brings the record of links up to date, and rewrites any link among the
        results that would be wrong in the real folder.
        """
        found: list[PendingWrite] = []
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
                    found.append(PendingWrite(path, file.original))
        for write in found:
            for link in _links_at(f"{root}{write.path}"):
                with suppress(OSError):
                    self._fix_link_for_write_back(root, link)
        return found

    def add(self, path: str, entry: TrackedFile | TrackedFolder) -> None:
        """Track an entry that now exists in both places."""
        parent, name = os.path.split(path)
        if isinstance(entry, TrackedFile):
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

    def forget_all(self) -> None:
        self.folders, self.files, self.new = {}, {}, {}

    def own_writes(self, root: Path) -> Iterator[str]:
        """Yield the files that the model has written in its own folder, relative to that folder."""
        waiting = [(f"{root}{path}", "") for path in self.own_folders]
        count = 0
        for folder, prefix in waiting:  # The list grows as subfolders are found.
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
        """Whether a file was written after the working folder was built.

        A release's files have the times of their originals, which may even be in the future. Such a
        time is later than the file's ctime, which no real write's is.
        """
        return self.built_ns <= status.st_mtime_ns <= status.st_ctime_ns

    def _new_entries(self, root: Path, path: str) -> list[PendingWrite]:
        """Find the new entries of one tracked folder, and note the links that came or went."""
        place, folder = f"{root}{path}", self.folders[path]
        status = os.lstat(place)
        # The model has replaced the folder with something else, which is a new entry.
        if not stat.S_ISDIR(status.st_mode):
            for one in [one for one in (*self.folders, *self.files) if is_within(one, path)]:
                self.forget(one)
            return [PendingWrite(path, folder.original)]
        if status.st_mtime_ns == folder.clean_mtime_ns:
            return []
        # A folder's time is sure to show the next change only once it is older than a clock tick.
        is_settled = time.time_ns() - status.st_mtime_ns > COARSE_TICK_NS
        prefix, entries = f"{folder.original.rstrip('/')}/", _entries_of(place, folder)
        linked = {name for name, target in entries.items() if target == prefix + name}
        gone = [name for name, is_link in folder.links.items() if is_link and name not in linked]
        if gone and os.lstat(place).st_mtime_ns != status.st_mtime_ns:
            # The folder changed while it was listed, so a link may only seem to be gone. Try again
            # next time.
            return []
        for name in linked:
            if not folder.links.get(name):
                folder.links[name], self.is_saved = True, False
                self.files.pop(os.path.join(path, name), None)
                self.new.pop(os.path.join(path, name), None)
        for name in gone:
            self._track_removed_link(
                root, os.path.join(path, name), prefix + name, status.st_mtime_ns
            )
        paths = {os.path.join(path, name): prefix + name for name in entries.keys() - linked}
        found = [
            PendingWrite(one, real)
            for one, real in paths.items()
            if one not in self.files and one not in self.folders
        ]
        folder.clean_mtime_ns = status.st_mtime_ns if is_settled and not found else 0
        return found

    def _track_removed_link(self, root: Path, path: str, real: str, folder_mtime_ns: int) -> None:
        """The model has removed or replaced a link, as it does when it saves a file by renaming.

        What it puts there may replace the real file, but only if that was last written before the
        link went. Otherwise the entry is left untracked, so that it is new and replaces nothing.
        """
        parent, name = os.path.split(path)
        self.folders[parent].links[name], self.is_saved = False, False
        with suppress(OSError):
            gone_ns, status = folder_mtime_ns, os.lstat(real)
            with suppress(OSError):
                gone_ns = min(gone_ns, os.lstat(f"{root}{path}").st_ctime_ns)
            if status.st_mtime_ns <= gone_ns and not stat.S_ISDIR(status.st_mode):
                self.files[path] = TrackedFile(real, size_and_time(status))

    def _fix_link_for_write_back(self, root: Path, link: str) -> None:
        """Make a link that the model created or renamed mean the same in the real folder."""
        target = os.readlink(link)
        # An absolute link into the working folder would soon dangle, so it is made relative.
        if is_within(target, str(root)):
            temporary = f"{os.path.dirname(link)}/{TEMPORARY_PREFIX}link"
            os.symlink(os.path.relpath(target, os.path.dirname(link)), temporary)
            os.rename(temporary, link)
        elif self._has_lost_its_link(root, target) and os.path.isfile(target):
            # The model has renamed a link to a real file, as in rotating a log, and that left the
            # real file under its old name. So the new name becomes a copy of the real file, before
            # a new file under the old name replaces it.
            copy_into_place(os.path.realpath(target), link, lambda _: os.readlink(link) == target)

    def _has_lost_its_link(self, root: Path, real: str) -> bool:
        """Whether a tracked folder had a link to `real` under its own name, and no longer has."""
        if not os.path.isabs(real):
            return False
        original, name = os.path.split(real)
        for path, folder in self.folders.items():
            if folder.original == original and name in folder.links:
                place = f"{root}{path}/{name}"
                return not os.path.islink(place) or os.readlink(place) != real
        return False


def size_and_time(status: os.stat_result) -> SizeAndTime:
    return status.st_size, status.st_mtime_ns


def content_id(path: str) -> str:
    """Text that identifies an entry's content: a file's SHA-256, a link's target, or nothing."""
    if os.path.islink(path):
        return f"link to {os.readlink(path)}"
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def real_file_is_unchanged(file: TrackedFile) -> bool:
    """Whether the real file is as it was last copied, and nothing has it open for writing."""
    with suppress(OSError):
        is_same = size_and_time(os.lstat(file.original)) == file.real
        return is_same and not is_open_for_writing(file.original)
    return False


def _has_changed(place: str, file: TrackedFile, read_anyway: bool, stopped: bool) -> bool:
    """Whether the working folder's copy differs from what was last copied.

    Unless `read_anyway` is set, a copy with the same size, time and inode is taken to be unchanged.
    """
    now_ns, status = time.time_ns(), os.lstat(place)
    if (size_and_time(status), status.st_ino) == (file.copy, file.inode) and not read_anyway:
        return False
    if os.path.islink(place) and os.path.realpath(place) == os.path.realpath(file.original):
        return False  # It is a link to the real file, as a pinned file is.
    if status.st_size != file.copy[0] or (status.st_size > MAX_BYTES_WHILE_RUNNING and not stopped):
        return True
    if content_id(place) != file.digest:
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


def _entries_of(place: str, folder: TrackedFolder) -> dict[str, str]:
    """List the entries of a folder that are new, or that may be links to the real ones.

    Each name maps to its target if it is a link, and otherwise to an empty string.
    """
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
