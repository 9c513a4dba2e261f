"""The release store's operations. Each of them blocks, and may be called from any thread."""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Final

from msgspec import Struct

from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.reports.history import History
from shoal.linux.heap import trim_heap
from shoal.scheduler.core.events import Retain
from shoal.scheduler.store.disk.history import read_history, write_history
from shoal.scheduler.store.disk.layout import NO_ROOM, StoreArea, remove
from shoal.scheduler.store.disk.location import take_store
from shoal.scheduler.store.disk.objects import ObjectStore
from shoal.scheduler.store.disk.stale import remove_stale_stores
from shoal.scheduler.store.files.listing import (
    Excluded,
    ListingScope,
    Stamp,
    TooManyFilesError,
    is_within,
    list_model,
)
from shoal.scheduler.store.files.manifest import Manifest
from shoal.scheduler.store.inventory import Inventory, ReleaseKey, WorkingFolder, changed_pin
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.snapshots import sources
from shoal.scheduler.store.snapshots.importer import FileImporter
from shoal.scheduler.store.snapshots.snapshot import SnapshotTaker
from shoal.scheduler.store.working_folders.builder import (
    BuiltFolder,
    build_working_folder,
    shown_path,
)
from shoal.scheduler.store.working_folders.sharing import NoRoomForCopyError, ObjectSharing
from shoal.scheduler.store.working_folders.siblings import SiblingLinker
from shoal.scheduler.store.write_back.outputs import OutputRegistry
from shoal.scheduler.store.write_back.tracker import WriteTracker
from shoal.scheduler.store.write_back.writer import WriteBack

logger = logging.getLogger(__name__)

# The most time spent removing files at exit. The next start removes the rest.
CLEAN_UP_LIMIT_S: Final = 5.0
_MAX_REMEMBERED_REPOSITORIES: Final = 1024


class _LastSnapshot(Struct, frozen=True):
    """Enough about a model's last snapshot to tell from `stat` that nothing has changed."""

    scope: ListingScope
    override: Override | None
    stamp: str
    version_names: tuple[str, ...]
    release: str
    # The files outside the model's folder, with their stamps. The model may write to them later,
    # which must not look like a change.
    linked: dict[str, Stamp]


class ReleaseStore:
    """One server's release store. The caller must have locked the runtime folder.

    Creating it raises `ShoalError` if no folder can be used.

    Every `WorkingFolder` that a method returns is leased. It stays until it is given back to
    `collect`, and from then on for as long as the core retains it.
    """

    def __init__(self, settings: Settings, runtime_folder: Path) -> None:
        self._settings = settings
        location = take_store(settings, runtime_folder.absolute())
        self.folder = folder = location.folder
        self._spare = StoreArea(runtime_folder.resolve() / "shoal-overflow")
        self._default_parent = location.parent
        self._store_folders = [
            os.path.realpath(self._default_parent or folder.path),
            str(self._spare.path),
        ]
        self._siblings = SiblingLinker()
        self._sharing = ObjectSharing()
        self._outputs = OutputRegistry()
        self._write_back = WriteBack(folder.kept, self._outputs)
        self._last_snapshots: dict[str, _LastSnapshot] = {}
        # For each repository's resolved path, its path as --model-repository gave it.
        self._repositories: dict[str, str] = {}
        self._restore_lock = threading.Lock()
        try:
            self._leftovers = self._set_leftovers_aside()
            self._objects = ObjectStore(folder, self._spare, location.budget_bytes)
            self._inventory = Inventory(folder, self._objects)
        except OSError as error:
            folder.unlock()
            message = f"cannot read the release store {folder.path} ({error.strerror})"
            raise ShoalError(f"{message}; delete it, or set --release-dir") from None
        self.history = read_history(folder)

    def tidy(self) -> None:
        """Remove what earlier servers left behind. This can be slow, and nothing waits for it."""
        for path in self._leftovers:
            remove(path)
        if self._default_parent is not None:
            remove_stale_stores(self._default_parent)

    def close(self) -> None:
        """Finish the write-back, remove the working folders and unlock. No worker may be left."""
        for working in self._inventory.working_folders():
            self._write_back.after_stopping(working.path, working.tracker)
        # Also finish the folders that a collection has dropped but not yet removed.
        self._finish_leftover_writes()
        deadline_s = time.monotonic() + CLEAN_UP_LIMIT_S
        remove(self._spare.path)
        with suppress(OSError):
            for path in [*self.folder.tmp.iterdir(), *self.folder.run.iterdir()]:
                remove(path, lambda: time.monotonic() < deadline_s)
        self._mark_as_used()
        self.folder.unlock()

    def scan(
        self, name: str, directory: Path, repository: Path, override: Override | None
    ) -> WorkingFolder | ModelSource | BrokenModel:
        """Return a draft of the model, or its last working folder if no file has changed.

        `directory` is the model's folder under the resolved repository. `repository` is the path of
        that repository as --model-repository gave it.
        """
        if working := self._lease_if_unchanged(name, str(directory), override):
            return working
        source = sources.read_in_repository(name, directory, override, self._settings)
        if isinstance(source, BrokenModel):
            return source
        try:
            scope = sources.scope_of(source, override, self._settings)
            listing = list_model(scope, self._excluded_from(name))
        except (ShoalError, OSError) as error:
            return _broken(name, error)
        with self._inventory.lock:
            self._inventory.expect_snapshot(name)
            self._repositories.pop(str(directory.parent), None)
            self._repositories[str(directory.parent)] = _without_dots(repository)
            if len(self._repositories) > _MAX_REMEMBERED_REPOSITORIES:
                del self._repositories[next(iter(self._repositories))]
        return sources.as_draft(source, listing)

    def running_models(self) -> set[str]:
        return {working.source.name for working in self._inventory.working_folders()}

    def finish_scan(self, existing: Collection[str]) -> None:
        """Forget the models that are gone, and let working folders see new siblings."""
        self._inventory.expect_only(existing)
        folders = self._inventory.working_folders()
        ancestors = (ancestor for one in folders for ancestor in one.ancestors)
        if self._siblings.refresh(ancestors, existing):
            # The trackers must see now that a link has gone. If a new real file took its name
            # first, the model would seem to have replaced that file.
            self.write_back()

    def write_back(self, at_once: bool = False) -> int:
        """Copy what running models have written outside their folders to the real file system.

        Files that changed a moment ago are included only with `at_once`. Returns how many files and
        folders were checked.
        """
        count = 0
        for working in self._inventory.working_folders():
            if tracker := working.tracker:
                if not self._write_back.while_running(working.path, tracker, at_once):
                    break
                count += len(tracker.folders) + len(tracker.files)
        return count

    def take_snapshot(
        self, draft: ModelSource, override: Override | None, progress: Progress
    ) -> WorkingFolder | BrokenModel:
        """Make a release of a draft's files, and return its working folder.

        For each model, only one call of this method or of `open_release` may be under way at a
        time.
        """
        result: WorkingFolder | BrokenModel | None
        try:
            result = self._lease_if_unchanged(draft.name, draft.directory, override)
            result = result or self._take_snapshot(draft, override, progress)
        except (ShoalError, OSError) as error:
            result = _broken(draft.name, error)
        self._inventory.snapshot_ended(draft.name)
        return result

    def open_release(
        self, model: str, release: str, progress: Progress
    ) -> WorkingFolder | BrokenModel:
        """Return a working folder for a stored release, as a rollback needs."""
        key = model, release
        if working := self._inventory.lease(key):
            return working
        try:
            manifest = self._inventory.checkout(key)
            try:
                progress.begin(0, len(manifest.files))
                if path := changed_pin(manifest.pins()):
                    shown = shown_path(path, manifest)
                    raise ShoalError(f"there was no room to keep {shown}, and it has changed since")
                self._restore_folder()
                return self._build(manifest, progress)
            finally:
                self._inventory.checkin(key)
        except (ShoalError, OSError) as error:
            cause = error.message if isinstance(error, ShoalError) else error.strerror
            reason = f"{model}: cannot open release {release}: {cause}"
            return BrokenModel(model, sources.valid_utf8(reason))

    def collect(self, retain: Retain, returned: Iterable[WorkingFolder]) -> frozenset[ReleaseKey]:
        """End these leases and remove what is not needed. Returns the releases that can open."""
        for working in self._inventory.collect(retain, returned):
            self._sharing.release(working.path)
            self._write_back.after_stopping(working.path, working.tracker)
            remove(working.area.set_aside(working.path))
        with self._inventory.lock:
            running = {working.key for working in self._inventory.working_folders()}
            self._last_snapshots = {
                name: last
                for name, last in self._last_snapshots.items()
                if (name, last.release) in running
            }
        self._mark_as_used()
        # A collection follows every snapshot and the end of every release, so much memory has just
        # been freed.
        trim_heap()
        return self._inventory.openable()

    def save_history(self, history: History) -> None:
        """Write history.json. Raises `OSError`."""
        self._restore_folder()
        write_history(self.folder, history)

    def _lease_if_unchanged(
        self, name: str, directory: str, override: Override | None
    ) -> WorkingFolder | None:
        last = self._last_snapshots.get(name)
        if last is None or (last.scope.directory, last.override) != (directory, override):
            return None
        try:
            listing = list_model(last.scope, self._excluded_from(name, last.linked))
        except (ShoalError, OSError):
            return None
        if (listing.stamp, listing.version_names) != (last.stamp, last.version_names):
            return None
        return self._inventory.lease((name, last.release))

    def _take_snapshot(
        self, draft: ModelSource, override: Override | None, progress: Progress
    ) -> WorkingFolder | BrokenModel:
        self._restore_folder()
        real_repository = os.path.dirname(draft.directory)
        repository = self._repositories.get(real_repository, real_repository)
        with closing(FileImporter(self._inventory, self._objects, progress)) as importer:
            taker = SnapshotTaker(
                self._settings, importer, self._excluded_from(draft.name), progress
            )
            snapshot = taker.take(draft, override, repository)
            if isinstance(snapshot, BrokenModel):
                return snapshot
            manifest, listing = snapshot.manifest, snapshot.listing
            working = self._inventory.lease((draft.name, manifest.release), manifest.pins())
            try:
                result = working or self._build(manifest, progress)
            except NoRoomForCopyError:
                manifest = snapshot.with_large_files_pinned()
                result = self._build(manifest, progress)
            if isinstance(result, WorkingFolder):
                with self._inventory.lock:
                    # Save the manifest even for a known release: its new stamps save the next start
                    # from reading the files.
                    self._inventory.add_release(manifest, result)
                    self._last_snapshots[draft.name] = _LastSnapshot(
                        snapshot.scope,
                        override,
                        listing.stamp,
                        listing.version_names,
                        manifest.release,
                        {
                            path: stamp
                            for path, stamp in listing.tree.files.items()
                            if not is_within(path, listing.real_directory)
                        },
                    )
            return result

    def _build(self, manifest: Manifest, progress: Progress) -> WorkingFolder | BrokenModel:
        """Build a release's working folder, read its configuration there, and lease it."""
        if manifest.environment != sources.valid_utf8(manifest.environment):
            raise ShoalError("the real path of its environment is not UTF-8; rename it")
        built = self._build_folder(manifest, progress)
        source = sources.read_in_working_folder(manifest, built, self._settings)
        if isinstance(source, BrokenModel):
            self._sharing.release(built.path)
            remove(built.path)
            return source
        working = WorkingFolder(
            built.path, built.area, source, manifest.pins(), built.ancestors, built.tracker
        )
        if built.tracker:
            self._outputs.add_links(built.path, built.tracker.outputs)
        self._inventory.add_working_folder(working)
        return working

    def _build_folder(self, manifest: Manifest, progress: Progress) -> BuiltFolder:
        """Build the folder in the store, or in the spare area if the store's disk is full."""

        def build(area: StoreArea) -> BuiltFolder:
            area.create()
            return build_working_folder(
                manifest, self._objects, area, self._siblings, self._sharing, progress
            )

        try:
            return build(self.folder)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        logger.warning(
            "the release store is full, so %s runs in the runtime folder", manifest.model
        )
        return build(self._spare)

    def _restore_folder(self) -> None:
        # A failure is left to the next step, which uses the spare area or reports the error.
        with self._restore_lock, suppress(OSError, ShoalError):
            self.folder.restore()

    def _set_leftovers_aside(self) -> list[Path]:
        """Clear run/ of what a killed server left, and return the folders for `tidy` to remove.

        Partial copies are removed at once, because their room is needed.
        """
        folder = self.folder
        self._finish_leftover_writes()
        remove(self._spare.path)
        for path in list(folder.tmp.iterdir()):
            if not path.is_dir():
                remove(path)
        for path in list(folder.run.iterdir()):
            if folder.set_aside(path) == path:
                remove(path)
        return list(folder.tmp.iterdir())

    def _finish_leftover_writes(self) -> None:
        """Finish the write-back of every working folder on disk that still has a saved tracker."""
        for area in (self.folder, self._spare):
            for root in list(area.run.glob("*")):
                self._write_back.after_stopping(root, WriteTracker.read(root))

    def _excluded_from(self, model: str, earlier: dict[str, Stamp] | None = None) -> Excluded:
        return Excluded(self._store_folders, partial(self._outputs.is_output, model), earlier or {})

    def _mark_as_used(self) -> None:
        """Keep other servers from removing this store as stale."""
        with suppress(OSError):
            os.utime(self.folder.owner)


def _without_dots(path: Path) -> str:
    """Remove each `..` from an absolute path, since one could lead out of a working folder.

    Links before the last `..` are resolved, and those after it are kept.
    """
    parts = path.parts
    resolved = len(parts) - parts[::-1].index("..") if ".." in parts else 1
    return str(Path(os.path.realpath(Path(*parts[:resolved])), *parts[resolved:]))


def _broken(name: str, error: ShoalError | OSError) -> BrokenModel:
    if isinstance(error, TooManyFilesError):
        cause = f"{error.message}; move some out of its folder, or pack them into an archive"
    elif isinstance(error, ShoalError):
        cause = error.message
    else:
        cause = f"cannot copy its files to the release store: {error.strerror}"
    return BrokenModel(name, sources.valid_utf8(f"{name}: {cause}"))
