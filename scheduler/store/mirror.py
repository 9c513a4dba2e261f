"""Builds a release's working folder, in which every file is at its original absolute path.

For a repository /srv/models, a model's folder is `run/MODEL-ID/srv/models/MODEL`. The target of a
link is copied to its own original path, and the link leads there. So `..`, `dirname` and `realpath`
give what they gave in the repository, under one prefix.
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
from shoal.scheduler.store.layout import NO_ROOM, Area, remove
from shoal.scheduler.store.listing import is_within
from shoal.scheduler.store.manifest import Manifest
from shoal.scheduler.store.objects import SMALL_BYTES, Objects
from shoal.scheduler.store.outside import NO_VERSION, File, Folder, Outside, digest_of, version_of
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.sharing import NoRoomForCopyError, Sharing
from shoal.scheduler.store.siblings import Ancestor, Siblings

_CHUNK_BYTES: Final = 16 << 20


class Mirror(Struct):
    path: Path
    area: Area
    may_write: bool
    shared: list[str] = []  # The files that are not its own copies.
    ancestors: list[Ancestor] = []
    outside: Outside | None = None

    def place_of(self, original: str) -> str:
        return f"{self.path}{original}"


def build_mirror(
    manifest: Manifest,
    objects: Objects,
    area: Area,
    siblings: Siblings,
    sharing: Sharing,
    progress: Progress,
) -> Mirror:
    """Raises `OSError`, or `ShoalError` for a file that it cannot have. Nothing is then left."""
    mirror = Mirror(_new_folder(manifest, area), area, manifest.may_write())
    sharing.release(mirror.path)  # One with this name may have been deleted from outside.
    try:
        _fill(mirror, manifest, objects, sharing, progress)
        if manifest.needs_siblings:
            siblings.link(mirror.ancestors)
            mirror.outside = _outside(mirror, manifest)
            mirror.outside.writes(mirror.path)  # There are none yet, but it notes the links.
            mirror.outside.save(mirror.path)
    except BaseException:
        sharing.release(mirror.path)
        remove(mirror.path)
        raise
    return mirror


def shown_path(path: str, manifest: Manifest) -> str:
    """A file's name for a message. Clients may read it, so it is never absolute."""
    top = _own_folder(manifest)
    return os.path.relpath(path, top) if is_within(path, top) else os.path.basename(path)


def _new_folder(manifest: Manifest, area: Area) -> Path:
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
    mirror: Mirror, manifest: Manifest, objects: Objects, sharing: Sharing, progress: Progress
) -> None:
    links = dict(manifest.links)
    if manifest.repository != manifest.real_repository:
        links[manifest.repository] = manifest.real_repository
    entries = _entries([*manifest.folders, *manifest.files, *links, *manifest.exits])
    complete = set(manifest.folders)
    for folder in sorted(complete | entries.keys()):
        place = mirror.place_of(folder)
        if folder != "/":
            os.mkdir(place)
        if folder not in complete and manifest.needs_siblings:
            original = _as_written(folder, manifest)
            pool = pool_of(str(mirror.path), original)
            mirror.ancestors.append(Ancestor(place, original, entries[folder], pool))

    for path in manifest.files:
        progress.advance()
        if not _place_file(path, manifest, mirror, objects, sharing, progress):
            shown = shown_path(path, manifest)
            raise ShoalError(f"the stored copy of {shown} is missing or damaged")
    # What has files of the release inside it is a folder by now, with links to its other entries.
    for path in links.keys() - entries.keys():
        os.symlink(os.path.relpath(links[path], os.path.dirname(path)), mirror.place_of(path))
    for path in manifest.exits.keys() - entries.keys() - links.keys() - complete:
        if path not in manifest.files:
            os.symlink(_as_written(manifest.exits[path], manifest), mirror.place_of(path))


def _outside(mirror: Mirror, manifest: Manifest) -> Outside:
    """A version folder is the model's own even if it is a link, as the model's folder itself is."""
    top = _own_folder(manifest)
    versions = (path for path in manifest.links if re.fullmatch(f"{re.escape(top)}/[0-9]+", path))
    linked = (manifest.links[path] for path in versions)
    own = [top, *(path for path in linked if not is_within(path, top))]
    # The file system's clock, which may be a tick behind the system's.
    outside = Outside(manifest.model, own, built_ns=mirror.path.stat().st_mtime_ns)

    def is_outside(path: str) -> bool:
        return not any(is_within(path, folder) for folder in own)

    for ancestor in mirror.ancestors:
        path = ancestor.path.removeprefix(str(mirror.path))
        outside.folders[path] = Folder(ancestor.original, ancestor.own)
    copied = set(filter(is_outside, manifest.folders))
    for path in sorted(copied):
        names = set(os.listdir(mirror.place_of(path)))
        outside.folders[path] = Folder(_as_written(path, manifest), names)

    for path in filter(is_outside, {*copied, *manifest.files, *manifest.links, *manifest.exits}):
        (parent, name), original = os.path.split(path), _as_written(path, manifest)
        place, file = mirror.place_of(path), manifest.files.get(path)
        if parent not in copied:
            if path in manifest.links:  # It is on the way to the model's folder.
                continue
            outside.targets[path] = original
        if path in outside.folders:
            continue
        if file:
            real = file.size_bytes, file.mtime_ns
            digest = digest_of(place) if os.path.islink(place) else file.digest
        elif os.readlink(place) == original:
            outside.folders[parent].links[name] = True
            outside.outputs.append(path)
            watch_link(place)
            continue
        else:
            real, digest = NO_VERSION, digest_of(place)
            with suppress(OSError):
                real = version_of(os.lstat(original)) if os.path.islink(original) else real
        status = os.lstat(place)
        outside.files[path] = File(original, real, digest, version_of(status), status.st_ino)
    return outside


def _own_folder(manifest: Manifest) -> str:
    directory = f"{manifest.real_repository.rstrip('/')}/{manifest.model}"
    return manifest.links.get(directory, directory)


def _entries(paths: list[str]) -> dict[str, set[str]]:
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


def _as_written(path: str, manifest: Manifest) -> str:
    """A way to `path` through the repository's own link, if it has one.

    It still leads somewhere after that link is swapped and the old tree is deleted.
    """
    written, real = manifest.repository, manifest.real_repository
    if is_within(path, real) or (is_within(real, path) and not is_within(written, path)):
        relative = os.path.relpath(path, real)
        return written if relative == "." else os.path.join(written, relative)
    return path


def _place_file(
    path: str,
    manifest: Manifest,
    mirror: Mirror,
    objects: Objects,
    sharing: Sharing,
    progress: Progress,
) -> bool:
    """False if its object is damaged."""
    file, place = manifest.files[path], mirror.place_of(path)
    if file.pinned:
        os.symlink(path, place)
        mirror.shared.append(place)
        return True
    if file.size_bytes <= SMALL_BYTES:
        if (content := objects.read_small(file.digest)) is None:
            return False
        Path(place).write_bytes(content)
    elif not objects.is_intact(file.digest, file.size_bytes):
        return False
    elif not _clone(stored := objects.path(file.digest), place):
        if sharing.claim(stored, mirror.path, mirror.may_write):
            _share(stored, place)
            mirror.shared.append(place)
            return True
        if mirror.area is objects.spare or not objects.disk_has_room(file.size_bytes):
            raise NoRoomForCopyError(
                f"the release store has no room for a second copy of {shown_path(path, manifest)}, "
                "which a server that runs as root needs; free some disk space"
            )
        _copy(stored, place, file.size_bytes, progress)
        if not objects.is_intact(file.digest, file.size_bytes):  # The other release wrote to it.
            return False
    os.chmod(place, 0o755 if file.executable else 0o644)
    os.utime(place, ns=(file.mtime_ns, file.mtime_ns))  # An environment's bytecode goes by this.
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
