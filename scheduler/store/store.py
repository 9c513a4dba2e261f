"""The release store's operations. Each blocks, and may be called from any thread."""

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
from shoal.scheduler.store import drafts
from shoal.scheduler.store.history import read_history, write_history
from shoal.scheduler.store.intake import Intake
from shoal.scheduler.store.inventory import Inventory, Key, WorkingFolder, changed_pin
from shoal.scheduler.store.layout import NO_ROOM, Area, remove
from shoal.scheduler.store.listing import (
    Excluded,
    Scope,
    Stamp,
    TooManyFilesError,
    is_within,
    list_model,
)
from shoal.scheduler.store.location import take_store
from shoal.scheduler.store.manifest import Manifest
from shoal.scheduler.store.mirror import Mirror, build_mirror, shown_path
from shoal.scheduler.store.objects import Objects
from shoal.scheduler.store.outputs import Outputs
from shoal.scheduler.store.outside import Outside
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.sharing import NoRoomForCopyError, Sharing
from shoal.scheduler.store.siblings import Siblings
from shoal.scheduler.store.snapshot import SnapshotTaker
from shoal.scheduler.store.stale import remove_stale_stores
from shoal.scheduler.store.write_back import WriteBack

logger = logging.getLogger(__name__)

CLEAN_UP_LIMIT_S: Final = 5.0  # At exit. The next start removes what is left.
_MAX_REMEMBERED_REPOSITORIES: Final = 1024


class _LastSnapshot(Struct, frozen=True):
    """Enough to tell, without opening a file, that another snapshot would give the same."""

    scope: Scope
    override: Override | None
    stamp: str
    version_names: tuple[str, ...]
    release: str
    linked: dict[str, Stamp]  # Its files outside the model's folder, which may become outputs.


class ReleaseStore:
    """Raises `ShoalError` if no store can be used. The caller must hold the runtime folder.

    Every `WorkingFolder` that a method returns is leased. It stays until it is given back to
    `collect`, and from then on for as long as the core retains it.
    """

    def __init__(self, settings: Settings, runtime_folder: Path) -> None:
        self._settings = settings
        location = take_store(settings, runtime_folder.absolute())
        self.folder = folder = location.folder
        self._spare = Area(runtime_folder.resolve() / "shoal-overflow")
        self._others = location.parent
        self._excluded = [os.path.realpath(self._others or folder.path), str(self._spare.path)]
        self._siblings = Siblings()
        self._sharing = Sharing()
        self._outputs = Outputs()
        self._write_back = WriteBack(folder.kept, self._outputs)
        self._last: dict[str, _LastSnapshot] = {}
        self._repositories: dict[str, str] = {}  # From where one led to how the flag gave it.
        self._restore_lock = threading.Lock()
        try:
            self._leftovers = self._set_leftovers_aside()
            self._objects = Objects(folder, self._spare, location.budget_bytes)
            self._inventory = Inventory(folder, self._objects)
        except OSError as error:
            folder.unlock()
            message = f"cannot read the release store {folder.path} ({error.strerror})"
            raise ShoalError(f"{message}; delete it, or set --release-dir") from None
        self.history = read_history(folder)

    def tidy(self) -> None:
        """Remove what earlier servers left. It can take long, and nothing need wait for it."""
        for path in self._leftovers:
            remove(path)
        if self._others is not None:
            remove_stale_stores(self._others)

    def close(self) -> None:
        """Call once no worker is left."""
        for working in self._inventory.working_folders():
            self._write_back.after_stopping(working.path, working.outside)
        self._finish_leftover_writes()  # Of those that were on their way out.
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
        """The model's last working folder if its files have not changed, and otherwise a draft.

        `directory` is in the resolved repository, and `repository` is that as the flag gave it.
        """
        if working := self._if_unchanged(name, str(directory), override):
            return working
        source = drafts.read_in_repository(name, directory, override, self._settings)
        if isinstance(source, BrokenModel):
            return source
        try:
            scope = drafts.scope_of(source, override, self._settings)
            listing = list_model(scope, self._excluded_from(name))
        except (ShoalError, OSError) as error:
            return _broken(name, error)
        with self._inventory.lock:
            self._inventory.awaited.add(name)
            self._repositories.pop(str(directory.parent), None)
            self._repositories[str(directory.parent)] = _without_dots(repository)
            if len(self._repositories) > _MAX_REMEMBERED_REPOSITORIES:
                del self._repositories[next(iter(self._repositories))]
        return drafts.as_draft(source, listing)

    def running_models(self) -> set[str]:
        return {working.source.name for working in self._inventory.working_folders()}

    def finish_scan(self, existing: Collection[str]) -> None:
        """Forget the models that are gone, and let working folders see new siblings."""
        with self._inventory.lock:
            self._inventory.awaited.intersection_update(existing)
        folders = self._inventory.working_folders()
        self._siblings.models = frozenset(existing)
        if self._siblings.refresh(ancestor for one in folders for ancestor in one.ancestors):
            self.write_back()  # It must see that a link has gone, before its name is used again.

    def write_back(self, at_once: bool = False) -> int:
        """Copy what running models have written outside their folders to the real file system.

        With `at_once`, also what they wrote a moment ago. Returns how many places it looked at.
        """
        count = 0
        for working in self._inventory.working_folders():
            if outside := working.outside:
                if not self._write_back.while_running(working.path, outside, at_once):
                    break
                count += len(outside.folders) + len(outside.files)
        return count

    def take_snapshot(
        self, draft: ModelSource, override: Override | None, progress: Progress
    ) -> WorkingFolder | BrokenModel:
        """Only one snapshot or `open_release` may be under way for each model."""
        result: WorkingFolder | BrokenModel | None
        try:
            result = self._if_unchanged(draft.name, draft.directory, override)
            result = result or self._take_snapshot(draft, override, progress)
        except (ShoalError, OSError) as error:
            result = _broken(draft.name, error)
        with self._inventory.lock:
            self._inventory.awaited.discard(draft.name)
        return result

    def open_release(
        self, model: str, release: str, progress: Progress
    ) -> WorkingFolder | BrokenModel:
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
                self._restore()
                return self._build(manifest, progress)
            finally:
                self._inventory.checkin(key)
        except (ShoalError, OSError) as error:
            cause = error.message if isinstance(error, ShoalError) else error.strerror
            reason = f"{model}: cannot open release {release}: {cause}"
            return BrokenModel(model, drafts.printable(reason))

    def collect(self, retain: Retain, returned: Iterable[WorkingFolder]) -> frozenset[Key]:
        """End these leases, remove what is not needed, and say which releases can be opened."""
        for working in self._inventory.collect(retain, returned):
            self._sharing.release(working.path)
            self._write_back.after_stopping(working.path, working.outside)
            remove(working.area.set_aside(working.path))
        with self._inventory.lock:
            running = {working.key for working in self._inventory.working_folders()}
            self._last = {
                name: last for name, last in self._last.items() if (name, last.release) in running
            }
        self._mark_as_used()
        trim_heap()  # This follows every snapshot, and the end of every release.
        return self._inventory.openable()

    def save_history(self, history: History) -> None:
        """Raises `OSError`."""
        self._restore()
        write_history(self.folder, history)

    def _if_unchanged(
        self, name: str, directory: str, override: Override | None
    ) -> WorkingFolder | None:
        last = self._last.get(name)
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
        self._restore()
        real_repository = os.path.dirname(draft.directory)
        repository = self._repositories.get(real_repository, real_repository)
        with closing(Intake(self._inventory, progress)) as intake:
            taker = SnapshotTaker(self._settings, intake, self._excluded_from(draft.name), progress)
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
                    # Even for a known release: its new stamps spare the next start some reading.
                    self._inventory.add_release(manifest, result)
                    self._last[draft.name] = _LastSnapshot(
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
        if manifest.environment != drafts.printable(manifest.environment):
            raise ShoalError("the real path of its environment is not UTF-8; rename it")
        mirror = self._mirror(manifest, progress)
        source = drafts.read_in_mirror(manifest, mirror, self._settings)
        if isinstance(source, BrokenModel):
            self._sharing.release(mirror.path)
            remove(mirror.path)
            return source
        working = WorkingFolder(
            mirror.path, mirror.area, source, manifest.pins(), mirror.ancestors, mirror.outside
        )
        if mirror.outside:
            self._outputs.add_links(mirror.path, mirror.outside.outputs)
        self._inventory.add_working_folder(working)
        return working

    def _mirror(self, manifest: Manifest, progress: Progress) -> Mirror:
        def build(area: Area) -> Mirror:
            area.create()
            return build_mirror(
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

    def _restore(self) -> None:
        # If the disk is full, what follows falls back on the runtime folder or says so.
        with self._restore_lock, suppress(OSError, ShoalError):
            self.folder.restore()

    def _set_leftovers_aside(self) -> list[Path]:
        """Partial copies go at once, because their room is needed. Folders are left for `tidy`."""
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
        for area in (self.folder, self._spare):
            for root in list(area.run.glob("*")):
                self._write_back.after_stopping(root, Outside.read(root))

    def _excluded_from(self, model: str, earlier: dict[str, Stamp] | None = None) -> Excluded:
        return Excluded(self._excluded, partial(self._outputs.is_output, model), earlier or {})

    def _mark_as_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder.owner)


def _without_dots(path: Path) -> str:
    """An absolute path with no `..`, which would lead out of a working folder. Later links stay."""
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
    return BrokenModel(name, drafts.printable(f"{name}: {cause}"))
