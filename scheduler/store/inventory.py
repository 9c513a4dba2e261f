"""Which releases and working folders exist, and which of them may go."""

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
from shoal.scheduler.store.layout import NO_ROOM, Area, StoreFolder, remove
from shoal.scheduler.store.listing import Stamp
from shoal.scheduler.store.manifest import Manifest
from shoal.scheduler.store.objects import Objects
from shoal.scheduler.store.outside import Outside
from shoal.scheduler.store.siblings import Ancestor

logger = logging.getLogger(__name__)

Key = tuple[str, str]  # A model, and one of its releases.


class WorkingFolder(Struct, eq=False):
    path: Path
    area: Area
    source: ModelSource
    pins: dict[str, Stamp]
    ancestors: list[Ancestor]
    outside: Outside | None  # None for a model that is only data, and writes nothing.
    # How often its source has been handed out without the core having said since what it keeps.
    leases: int = 1

    @property
    def key(self) -> Key:
        return self.source.name, self.source.files.release


class _Release(Struct):
    """The part of a manifest that stays in memory."""

    digests: frozenset[str]
    stamps: dict[Stamp, str]
    pins: dict[str, Stamp]
    unsaved: Manifest | None = None  # The whole of it, while the disk is too full to take it.


def changed_pin(pins: dict[str, Stamp]) -> str | None:
    for path, stamp in pins.items():
        try:
            if Stamp.of(os.stat(path)) != stamp:
                return path
        except OSError:
            return path
    return None


class Inventory:
    """Safe from any thread, but not for the scheduler's loop: its lock is held during I/O."""

    def __init__(self, folder: StoreFolder, objects: Objects) -> None:
        self.objects = objects
        self.lock = objects.lock
        self._folder = folder
        self._releases: dict[Key, _Release] = {}
        self._newest: dict[str, Key] = {}
        self._digests: dict[Stamp, str] = {}
        self._stamp_counts: Counter[Stamp] = Counter()
        self._working: dict[Key, list[WorkingFolder]] = {}  # Several only if pinned files changed.
        self._retain: Retain | None = None  # Until the first, nothing is known to be spare.
        self._busy: Counter[Key] = Counter()
        # Models whose snapshot is still to come. It probably needs most of their newest release.
        self.awaited: set[str] = set()
        self._read_manifests()
        objects.adopt()

    def digest_of(self, stamp: Stamp) -> str | None:
        return self._digests.get(stamp)

    def add_release(self, manifest: Manifest, working: WorkingFolder) -> None:
        """`working` is leased, which keeps the release too."""
        with self.lock:
            self._index(manifest).unsaved = manifest
            self._save(working.key)

    def checkout(self, key: Key) -> Manifest:
        """A stored manifest. Its release stays until `checkin`. Raises `ShoalError`."""
        with self.lock:
            if key not in self._releases:
                raise ShoalError("it is no longer in the release store")
            try:
                manifest = self._releases[key].unsaved or _read(self._path(key))
            except (OSError, ValueError):
                self._drop(key)
                raise ShoalError("its manifest in the release store is damaged") from None
            self._busy[key] += 1
            return manifest

    def checkin(self, key: Key) -> None:
        with self.lock:
            self._busy -= Counter([key])

    def add_working_folder(self, working: WorkingFolder) -> None:
        with self.lock:
            # One with the same path was deleted from outside, and has now been built again.
            others = [one for one in self._working.get(working.key, ()) if one.path != working.path]
            self._working[working.key] = [working, *others]

    def working_folders(self) -> list[WorkingFolder]:
        with self.lock:
            return [one for folders in self._working.values() for one in folders]

    def lease(self, key: Key, pins: dict[str, Stamp] | None = None) -> WorkingFolder | None:
        """A working folder of this release that workers can still run in, if there is one.

        With `pins`, not one that has other files pinned: those are in a tree that may soon go.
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
        """Evict earlier releases until this much fits, unless it would not fit even then."""
        objects = self.objects
        shortage = objects.shortage_bytes if on_disk else objects.over_budget_bytes
        with self.lock:
            if shortage(size_bytes) <= 0:
                return True
            spare = self._evictable(sparing_awaited=False)
            holds = Counter(digest for key in spare for digest in self._releases[key].digests)
            if objects.bytes_freed_by(holds) < shortage(size_bytes):
                return False
            while spare and shortage(size_bytes) > 0:
                self._drop(spare.pop())
            return shortage(size_bytes) <= 0

    def collect(self, retain: Retain, returned: Iterable[WorkingFolder]) -> list[WorkingFolder]:
        """End these leases, and drop what is not needed. Returns the folders left to remove."""
        with self.lock:
            self._retain = retain
            for working in returned:
                working.leases -= 1
            doomed = []
            for working in self.working_folders():
                if not working.leases and working.source.directory not in retain.directories:
                    self._working[working.key].remove(working)
                    doomed.append(working)
            self._working = {key: folders for key, folders in self._working.items() if folders}

            spare, history = self._evictable(sparing_awaited=True), set(retain.history)
            while spare and (spare[-1] not in history or self.objects.over_budget_bytes() > 0):
                self._drop(spare.pop())
            for key in self._releases:
                self._save(key)
            return doomed

    def openable(self) -> frozenset[Key]:
        with self.lock:
            whole = {
                key: release.pins
                for key, release in self._releases.items()
                if self.objects.missing.isdisjoint(release.digests)
            }
        return frozenset(key for key, pins in whole.items() if not changed_pin(pins))

    def _evictable(self, sparing_awaited: bool) -> list[Key]:
        """The last is the first to go."""
        if (retain := self._retain) is None:
            return []
        needed = {*retain.held, *self._working, *self._busy}
        if sparing_awaited:
            needed.update(self._newest[model] for model in self.awaited & self._newest.keys())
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

    def _index(self, manifest: Manifest) -> _Release:
        key, files = (manifest.model, manifest.release), manifest.files.values()
        release = _Release(
            digests=frozenset(one.digest for one in files if not one.pinned),
            stamps={one.stamp: one.digest for one in files if one.stamp},
            pins=manifest.pins(),
        )
        self.objects.hold(release.digests)
        self._digests |= release.stamps
        self._stamp_counts.update(release.stamps.keys())
        self._unindex(key)
        self._releases[key], self._newest[manifest.model] = release, key
        return release

    def _unindex(self, key: Key) -> None:
        if release := self._releases.pop(key, None):
            self.objects.let_go(release.digests)
            for stamp in release.stamps:
                self._stamp_counts[stamp] -= 1
                if not self._stamp_counts[stamp]:
                    del self._stamp_counts[stamp], self._digests[stamp]

    def _drop(self, key: Key) -> None:
        remove(self._path(key))  # First, so that no manifest is left without its objects.
        with suppress(OSError):
            self._path(key).parent.rmdir()
        self._unindex(key)
        if self._newest.get(key[0]) == key:
            del self._newest[key[0]]

    def _save(self, key: Key) -> None:
        """What fails here is tried again at each collection."""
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

    def _path(self, key: Key) -> Path:
        return self._folder.releases / key[0] / f"{key[1]}.json"


def _read(path: Path) -> Manifest:
    return Manifest.decode(path.read_bytes())
