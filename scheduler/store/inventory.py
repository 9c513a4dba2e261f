"""Keeps track of the releases and working folders that exist, and removes those not needed."""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from shoal.config.model import ModelSource
from shoal.errors import ShoalError
from shoal.scheduler.core.events import Retain
from shoal.scheduler.store.disk.layout import NO_ROOM, StoreArea, StoreFolder, remove
from shoal.scheduler.store.disk.objects import ObjectStore
from shoal.scheduler.store.files.listing import Stamp
from shoal.scheduler.store.files.manifest import Manifest
from shoal.scheduler.store.working_folders.siblings import Ancestor
from shoal.scheduler.store.write_back.tracker import WriteTracker

logger = logging.getLogger(__name__)

ReleaseKey = tuple[str, str]  # A model's name, and the id of one of its releases.


class WorkingFolder(Struct, eq=False):
    """The folder that a release runs in, and the `source` that workers load from it."""

    path: Path
    area: StoreArea
    source: ModelSource
    pins: dict[str, Stamp]  # Its pinned files in the repository, each with the stamp it must keep.
    ancestors: list[Ancestor]
    tracker: WriteTracker | None  # None for a model that is only data, and writes nothing.
    # How many times its source has been handed to the core without the core having said yet whether
    # it needs it. A folder with leases is never removed.
    leases: int = 1

    @property
    def key(self) -> ReleaseKey:
        return self.source.name, self.source.files.release


class _IndexedRelease(Struct):
    """The part of a manifest that stays in memory."""

    digests: frozenset[str]  # The objects that it holds.
    stamps: dict[Stamp, str]  # The digest that belongs to each stamp of its large files.
    pins: dict[str, Stamp]
    unsaved: Manifest | None = None  # The complete manifest, for as long as it cannot be saved.


def changed_pin(pins: dict[str, Stamp]) -> str | None:
    """The path of a pinned file that has changed or gone, or None if there is none."""
    for path, stamp in pins.items():
        try:
            if Stamp.of(os.stat(path)) != stamp:
                return path
        except OSError:
            return path
    return None


class Inventory:
    """The index of releases and working folders.

    It is safe from any thread. But the scheduler's loop must not call it, because its lock is held
    during I/O.
    """

    def __init__(self, folder: StoreFolder, objects: ObjectStore) -> None:
        self._objects = objects
        self.lock = objects.lock
        self._folder = folder
        self._releases: dict[ReleaseKey, _IndexedRelease] = {}
        self._newest: dict[str, ReleaseKey] = {}  # The last release that was added, by model.
        self._digests: dict[Stamp, str] = {}  # The `stamps` of all releases together.
        self._stamp_counts: Counter[Stamp] = Counter()  # How many releases have each of those.
        # A release has several working folders only if its pinned files have changed.
        self._working: dict[ReleaseKey, list[WorkingFolder]] = {}
        # What the core last asked to keep. Until it has asked, nothing is evicted.
        self._retain: Retain | None = None
        self._checked_out: Counter[ReleaseKey] = Counter()
        # The models that have been scanned and whose snapshot is still to come. That snapshot will
        # probably reuse most of the objects of their newest release, which is therefore kept.
        self._awaited: set[str] = set()
        self._read_manifests()
        objects.adopt()

    def expect_snapshot(self, model: str) -> None:
        """Keep the model's newest release through collections, until `snapshot_ended`."""
        with self.lock:
            self._awaited.add(model)

    def snapshot_ended(self, model: str) -> None:
        with self.lock:
            self._awaited.discard(model)

    def expect_only(self, models: Iterable[str]) -> None:
        """Stop expecting a snapshot of any other model."""
        with self.lock:
            self._awaited.intersection_update(models)

    def digest_of(self, stamp: Stamp) -> str | None:
        """The digest of the large file with this stamp, if a stored release has that file."""
        return self._digests.get(stamp)

    def add_release(self, manifest: Manifest, working: WorkingFolder) -> None:
        """Record a release and save its manifest. The lease on `working` keeps it from eviction."""
        with self.lock:
            self._index(manifest).unsaved = manifest
            self._save(working.key)

    def checkout(self, key: ReleaseKey) -> Manifest:
        """Read a release's manifest, and keep the release until `checkin`. Raises `ShoalError`."""
        with self.lock:
            if key not in self._releases:
                raise ShoalError("it is no longer in the release store")
            try:
                manifest = self._releases[key].unsaved or _read(self._path(key))
            except (OSError, ValueError):
                self._drop(key)
                raise ShoalError("its manifest in the release store is damaged") from None
            self._checked_out[key] += 1
            return manifest

    def checkin(self, key: ReleaseKey) -> None:
        with self.lock:
            self._checked_out -= Counter([key])

    def add_working_folder(self, working: WorkingFolder) -> None:
        with self.lock:
            # Any known folder with the same path was deleted by someone else, so forget it.
            others = [one for one in self._working.get(working.key, ()) if one.path != working.path]
            self._working[working.key] = [working, *others]

    def working_folders(self) -> list[WorkingFolder]:
        with self.lock:
            return [one for folders in self._working.values() for one in folders]

    def lease(self, key: ReleaseKey, pins: dict[str, Stamp] | None = None) -> WorkingFolder | None:
        """Lease a working folder of this release that workers can still run in, if there is one.

        If `pins` is given, a folder that has pinned other files is passed over. Its files are in an
        earlier copy of the repository, which may soon be deleted.
        """
        with self.lock:
            for working in self._working.get(key, ()):
                if working.pins and pins is not None and pins != working.pins:
                    continue
                if os.path.isdir(working.source.directory) and not changed_pin(working.pins):
                    working.leases += 1
                    return working
        return None

    def make_room(self, size_bytes: int, on_disk: bool = True) -> bool:
        """Evict earlier releases until `size_bytes` fit. Returns whether they do.

        Nothing is evicted if that would not be enough. Without `on_disk`, only the budget counts,
        and not the disk's free space.
        """
        objects = self._objects
        shortage = objects.shortage_bytes if on_disk else objects.over_budget_bytes
        with self.lock:
            if shortage(size_bytes) <= 0:
                return True
            evictable = self._evictable(keep_awaited=False)
            holds = Counter(digest for key in evictable for digest in self._releases[key].digests)
            if objects.bytes_freed_by(holds) < shortage(size_bytes):
                return False
            while evictable and shortage(size_bytes) > 0:
                self._drop(evictable.pop())
            return shortage(size_bytes) <= 0

    def collect(self, retain: Retain, returned: Iterable[WorkingFolder]) -> list[WorkingFolder]:
        """End the leases on `returned`, and drop whatever `retain` does not ask to keep.

        Returns the working folders that are no longer needed, for the caller to remove.
        """
        with self.lock:
            self._retain = retain
            for working in returned:
                working.leases -= 1
            unneeded = []
            for working in self.working_folders():
                if not working.leases and working.source.directory not in retain.directories:
                    self._working[working.key].remove(working)
                    unneeded.append(working)
            self._working = {key: folders for key, folders in self._working.items() if folders}

            evictable, history = self._evictable(keep_awaited=True), set(retain.history)
            while evictable and (
                evictable[-1] not in history or self._objects.over_budget_bytes() > 0
            ):
                self._drop(evictable.pop())
            for key in self._releases:
                self._save(key)
            return unneeded

    def openable(self) -> frozenset[ReleaseKey]:
        """The releases that could be run now: no object is missing and no pinned file changed."""
        with self.lock:
            complete = {
                key: release.pins
                for key, release in self._releases.items()
                if self._objects.missing.isdisjoint(release.digests)
            }
        return frozenset(key for key, pins in complete.items() if not changed_pin(pins))

    def _evictable(self, keep_awaited: bool) -> list[ReleaseKey]:
        """The releases that nothing needs, with the first one to evict at the end."""
        if (retain := self._retain) is None:
            return []
        needed = {*retain.held, *self._working, *self._checked_out}
        if keep_awaited:
            needed.update(self._newest[model] for model in self._awaited & self._newest.keys())
        ranked = dict.fromkeys([*retain.history, *self._releases])
        return [key for key in ranked if key in self._releases and key not in needed]

    def _read_manifests(self) -> None:
        paths = self._folder.releases.glob("*/*.json")
        for path in sorted(paths, key=lambda path: path.lstat().st_mtime_ns):
            try:
                manifest = _read(path)
                if self._path((manifest.model, manifest.release)) != path:
                    raise ValueError("it describes another release")
            except (OSError, ValueError) as error:
                logger.warning("removing the damaged manifest %s: %s", path, error)
                remove(path)
            else:
                self._index(manifest)

    def _index(self, manifest: Manifest) -> _IndexedRelease:
        key, files = (manifest.model, manifest.release), manifest.files.values()
        release = _IndexedRelease(
            digests=frozenset(one.digest for one in files if not one.pinned),
            stamps={one.stamp: one.digest for one in files if one.stamp},
            pins=manifest.pins(),
        )
        self._objects.hold(release.digests)
        self._digests |= release.stamps
        self._stamp_counts.update(release.stamps.keys())
        self._unindex(key)
        self._releases[key], self._newest[manifest.model] = release, key
        return release

    def _unindex(self, key: ReleaseKey) -> None:
        if release := self._releases.pop(key, None):
            self._objects.release(release.digests)
            for stamp in release.stamps:
                self._stamp_counts[stamp] -= 1
                if not self._stamp_counts[stamp]:
                    del self._stamp_counts[stamp], self._digests[stamp]

    def _drop(self, key: ReleaseKey) -> None:
        # The manifest goes first, so that a crash leaves none without its objects.
        remove(self._path(key))
        with suppress(OSError):
            self._path(key).parent.rmdir()
        self._unindex(key)
        if self._newest.get(key[0]) == key:
            del self._newest[key[0]]

    def _save(self, key: ReleaseKey) -> None:
        """Write a release's manifest if it is unsaved. A failure is retried at each collection."""
        release = self._releases[key]
        if release.unsaved is None:
            return
        try:
            self._path(key).parent.mkdir(mode=0o700, exist_ok=True)
            self._folder.write(self._path(key), release.unsaved.encode())
            release.unsaved = None
        except OSError as error:
            level = logging.DEBUG if error.errno in NO_ROOM else logging.WARNING
            logger.log(level, "cannot save release %s of %s: %s", key[1], key[0], error.strerror)

    def _path(self, key: ReleaseKey) -> Path:
        return self._folder.releases / key[0] / f"{key[1]}.json"


def _read(path: Path) -> Manifest:
    return Manifest.decode(path.read_bytes())
