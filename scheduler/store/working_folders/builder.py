"""Builds a release's working folder, in which every file is at its original absolute path.

For a repository /srv/models, a model's folder is `run/MODEL-ID/srv/models/MODEL`. The target of a
link is copied to its own original path, and the link leads there. So `..`, `dirname` and `realpath`
give what they gave in the repository, under one prefix.

In this module, a `path` is a file's original path, and its `place` is that path under the prefix.
"""

import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Final

from msgspec import Struct

from shoal.errors import ShoalError
from shoal.ipc.sibling_links import pool_of, watch_link
from shoal.linux.syscalls import clone_file
from shoal.scheduler.store.disk.layout import NO_ROOM, StoreArea, remove
from shoal.scheduler.store.disk.objects import SMALL_BYTES, ObjectStore
from shoal.scheduler.store.files.listing import is_within
from shoal.scheduler.store.files.manifest import Manifest
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.working_folders.sharing import NoRoomForCopyError, ObjectSharing
from shoal.scheduler.store.working_folders.siblings import Ancestor, SiblingLinker
from shoal.scheduler.store.write_back.tracker import (
    UNKNOWN_SIZE_AND_TIME,
    TrackedFile,
    TrackedFolder,
    WriteTracker,
    content_id,
    size_and_time,
)

_CHUNK_BYTES: Final = 16 << 20


class BuiltFolder(Struct):
    """A working folder that has been built, and whose configuration has yet to be read."""

    path: Path
    area: StoreArea
    may_write: bool  # Whether the model has code of its own, which could write to its files.
    # The places that link to an object or to a pinned file, and so must not be written to.
    shared: list[str] = []
    ancestors: list[Ancestor] = []
    tracker: WriteTracker | None = None

    def place_of(self, original: str) -> str:
        return f"{self.path}{original}"


def build_working_folder(
    manifest: Manifest,
    objects: ObjectStore,
    area: StoreArea,
    siblings: SiblingLinker,
    sharing: ObjectSharing,
    progress: Progress,
) -> BuiltFolder:
    """Build a new working folder for a release in `area`.

    Raises `OSError`, or `ShoalError` if a file cannot be provided. A failure leaves nothing behind.
    """
    built = BuiltFolder(_new_folder(manifest, area), area, manifest.may_write())
    # An earlier folder of this name may have been deleted by someone else.
    sharing.release(built.path)
    try:
        _fill(built, manifest, objects, sharing, progress)
        if manifest.needs_siblings:
            siblings.link(built.ancestors)
            built.tracker = _new_tracker(built, manifest)
            # There are no writes yet, but the search records which links exist.
            built.tracker.find_writes(built.path)
            built.tracker.save(built.path)
    except BaseException:
        sharing.release(built.path)
        remove(built.path)
        raise
    return built


def shown_path(path: str, manifest: Manifest) -> str:
    """A file's name for an error message. Clients may see it, so it is never an absolute path."""
    top = _own_folder(manifest)
    return os.path.relpath(path, top) if is_within(path, top) else os.path.basename(path)


def _new_folder(manifest: Manifest, area: StoreArea) -> Path:
    name = f"{manifest.model[:50]}-{manifest.release}"  # 50 characters are at most 200 bytes.
    for number in count(1):
        path = area.run / (name if number == 1 else f"{name}.{number}")
        try:
            path.mkdir(mode=0o700)
        except FileExistsError:
            continue
        break
    return path


def _fill(
    built: BuiltFolder,
    manifest: Manifest,
    objects: ObjectStore,
    sharing: ObjectSharing,
    progress: Progress,
) -> None:
    """Create the folders, files and links of a release."""
    links = dict(manifest.links)
    if manifest.repository != manifest.real_repository:
        links[manifest.repository] = manifest.real_repository
    entries = _entries_by_folder([*manifest.folders, *manifest.files, *links, *manifest.exits])
    complete = set(manifest.folders)
    for folder in sorted(complete | entries.keys()):
        place = built.place_of(folder)
        if folder != "/":
            os.mkdir(place)
        if folder not in complete and manifest.needs_siblings:
            original = _through_repository_link(folder, manifest)
            pool = pool_of(str(built.path), original)
            built.ancestors.append(Ancestor(place, original, entries[folder], pool))

    for path in manifest.files:
        progress.advance()
        if not _place_file(path, manifest, built, objects, sharing, progress):
            shown = shown_path(path, manifest)
            raise ShoalError(f"the stored copy of {shown} is missing or damaged")
    # A link or an exit that has files of the release under it was created as a folder above, and is
    # skipped here. `SiblingLinker` adds links to its other entries.
    for path in links.keys() - entries.keys():
        os.symlink(os.path.relpath(links[path], os.path.dirname(path)), built.place_of(path))
    for path in manifest.exits.keys() - entries.keys() - links.keys() - complete:
        if path not in manifest.files:
            os.symlink(
                _through_repository_link(manifest.exits[path], manifest), built.place_of(path)
            )


def _new_tracker(built: BuiltFolder, manifest: Manifest) -> WriteTracker:
    """Record everything in a new working folder that is outside the model's own folder.

    The write-back later compares the folder with this record. A version folder is the model's own
    even if it is a link to somewhere else, and so is the model's folder itself.
    """
    top = _own_folder(manifest)
    versions = (path for path in manifest.links if re.fullmatch(f"{re.escape(top)}/[0-9]+", path))
    linked = (manifest.links[path] for path in versions)
    own = [top, *(path for path in linked if not is_within(path, top))]
    # The time is read from the file system, whose clock may be a tick behind the system's.
    tracker = WriteTracker(manifest.model, own, built_ns=built.path.stat().st_mtime_ns)

    def is_outside(path: str) -> bool:
        return not any(is_within(path, folder) for folder in own)

    for ancestor in built.ancestors:
        path = ancestor.path.removeprefix(str(built.path))
        tracker.folders[path] = TrackedFolder(ancestor.original, ancestor.own)
    copied = set(filter(is_outside, manifest.folders))
    for path in sorted(copied):
        names = set(os.listdir(built.place_of(path)))
        tracker.folders[path] = TrackedFolder(_through_repository_link(path, manifest), names)

    for path in filter(is_outside, {*copied, *manifest.files, *manifest.links, *manifest.exits}):
        (parent, name), original = os.path.split(path), _through_repository_link(path, manifest)
        place, file = built.place_of(path), manifest.files.get(path)
        if parent not in copied:
            if path in manifest.links:  # This link is on the way to the model's own folder.
                continue
            tracker.targets[path] = original
        if path in tracker.folders:
            continue
        if file:
            real = file.size_bytes, file.mtime_ns
            digest = content_id(place) if os.path.islink(place) else file.digest
        elif os.readlink(place) == original:  # It links to the real file, as for an output.
            tracker.folders[parent].links[name] = True
            tracker.outputs.append(path)
            watch_link(place)
            continue
        else:  # It is a copy of a link.
            real, digest = UNKNOWN_SIZE_AND_TIME, content_id(place)
            with suppress(OSError):
                real = size_and_time(os.lstat(original)) if os.path.islink(original) else real
        status = os.lstat(place)
        tracker.files[path] = TrackedFile(
            original, real, digest, size_and_time(status), status.st_ino
        )
    return tracker


def _own_folder(manifest: Manifest) -> str:
    """The real path of the model's folder."""
    directory = f"{manifest.real_repository.rstrip('/')}/{manifest.model}"
    return manifest.links.get(directory, directory)


def _entries_by_folder(paths: list[str]) -> dict[str, set[str]]:
    """For every folder above these paths, the names in it that lead to them."""
    entries: dict[str, set[str]] = {}
    for path in paths:
        while path != "/":
            path, name = os.path.split(path)
            known = path in entries
            entries.setdefault(path, set()).add(name)
            if known:
                break
    return entries


def _through_repository_link(path: str, manifest: Manifest) -> str:
    """Rewrite a real path to go through the repository's own link, if the repository is one.

    Such a path still leads somewhere after that link is swapped and the old tree is deleted.
    """
    written, real = manifest.repository, manifest.real_repository
    if is_within(path, real) or (is_within(real, path) and not is_within(written, path)):
        relative = os.path.relpath(path, real)
        return written if relative == "." else os.path.join(written, relative)
    return path


def _place_file(
    path: str,
    manifest: Manifest,
    built: BuiltFolder,
    objects: ObjectStore,
    sharing: ObjectSharing,
    progress: Progress,
) -> bool:
    """Put one file in the working folder. Returns False if its object is missing or damaged.

    A pinned file becomes a link to the repository, and a small file a copy. A large file is cloned
    if possible, hard-linked if that is safe, and copied otherwise.
    """
    file, place = manifest.files[path], built.place_of(path)
    if file.pinned:
        os.symlink(path, place)
        built.shared.append(place)
        return True
    if file.size_bytes <= SMALL_BYTES:
        if (content := objects.read_small(file.digest)) is None:
            return False
        Path(place).write_bytes(content)
    elif not objects.is_intact(file.digest, file.size_bytes):
        return False
    elif not _clone(stored := objects.path(file.digest), place):
        if sharing.claim(stored, built.path, built.may_write):
            _share(stored, place)
            built.shared.append(place)
            return True
        if built.area is objects.spare or not objects.disk_has_room(file.size_bytes):
            raise NoRoomForCopyError(
                f"the release store has no room for a second copy of {shown_path(path, manifest)}, "
                "which a server that runs as root needs; free some disk space"
            )
        _copy(stored, place, file.size_bytes, progress)
        # The release that links to the object wrote to it during the copy.
        if not objects.is_intact(file.digest, file.size_bytes):
            return False
    os.chmod(place, 0o755 if file.executable else 0o644)
    # Keep the original time, or the bytecode in an environment would no longer match its source.
    os.utime(place, ns=(file.mtime_ns, file.mtime_ns))
    return True


def _clone(stored: Path, place: str) -> bool:
    with stored.open("rb") as original, open(place, "xb") as clone:
        if clone_file(original.fileno(), clone.fileno()):
            return True
    os.unlink(place)
    return False


def _copy(stored: Path, place: str, size_bytes: int, progress: Progress) -> None:
    progress.begin(size_bytes, files=1)
    with stored.open("rb") as original, open(place, "xb") as copy:
        while sent_bytes := os.sendfile(copy.fileno(), original.fileno(), None, _CHUNK_BYTES):
            progress.advance(sent_bytes)


def _share(stored: Path, place: str) -> None:
    try:
        os.link(stored, place)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        os.symlink(stored, place)  # The working folder is on another file system.
