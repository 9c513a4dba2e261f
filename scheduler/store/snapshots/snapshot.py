"""Turns the files of one model in the repository into objects and a manifest.

Somebody may be copying files there at that moment. So they are listed, left to settle, read, and
listed again, and only an attempt whose two listings agree makes a release.
"""

import os
import time
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from shoal.config.model import ENSEMBLE, BrokenModel, ModelSource, Override
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.scheduler.store.disk.objects import SMALL_BYTES
from shoal.scheduler.store.files.listing import (
    Excluded,
    FileTree,
    ListingScope,
    ModelListing,
    TooManyFilesError,
    TreeWalker,
    is_within,
    list_model,
)
from shoal.scheduler.store.files.manifest import Manifest, StoredFile, name_release
from shoal.scheduler.store.files.settling import COARSE_TICK_NS, time_to_settle_ns
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.snapshots.importer import FileChangedError, FileImporter
from shoal.scheduler.store.snapshots.mentions import find_mentions
from shoal.scheduler.store.snapshots.sources import read_in_repository, scope_of

# How long to keep trying while files change. It counts from the end of the first attempt, which may
# itself take long.
RETRY_LIMIT_S = 5.0

# An entry of the model's folder that does not count, such as an unserved version, is copied if it
# is within these limits. Otherwise the working folder links to it in the repository.
MAX_UNCOUNTED_BYTES = 64 << 20
MAX_UNCOUNTED_FILES = 1_000
MAX_UNCOUNTED_TOTAL_BYTES = 128 << 20
MAX_UNCOUNTED_TOTAL_FILES: Final = 4_000
_MAX_BYTECODE_FILES: Final = 100_000  # Without bytecode, an environment is only slower to import.

# These backends read only the files that a configuration names, unless the model brings a library.
_DATA_BACKENDS: Final = (
    ENSEMBLE,
    "fil",
    "identity",
    "onnxruntime",
    "openvino",
    "tensorflow",
    "tensorrt",
)


class Snapshot(Struct, frozen=True):
    """A release's manifest, with the scope and the listing that it was made from."""

    manifest: Manifest
    scope: ListingScope
    listing: ModelListing

    def with_large_files_pinned(self) -> Manifest:
        """The manifest to use if the large files can be neither shared nor copied."""
        files, listing = dict(self.manifest.files), self.listing
        for path, stamp in listing.tree.files.items():
            if stamp.size_bytes > SMALL_BYTES:
                files[path] = replace(files[path], pinned=True, stamp=stamp)
        _pin_onnx_beside_pinned(listing, files)
        _, contents = name_release(listing.views, files, self.manifest.config_json)
        return replace(self.manifest, files=files, contents=contents)


class SnapshotTaker:
    """Takes one snapshot, trying again for as long as `RETRY_LIMIT_S` if its files change."""

    def __init__(
        self, settings: Settings, importer: FileImporter, excluded: Excluded, progress: Progress
    ) -> None:
        self._settings = settings
        self._importer = importer
        self._excluded = excluded
        self._progress = progress

    def take(
        self, draft: ModelSource, override: Override | None, repository: str
    ) -> Snapshot | BrokenModel:
        """Store the files of a draft, and make their manifest. Raises `ShoalError` and `OSError`.

        `repository` is the path of the draft's repository, as --model-repository gave it.
        """
        scope, deadline_s = scope_of(draft, override, self._settings), None
        while True:
            listing = self._list(scope)
            try:
                files = self._read(listing)
                # Read the configuration again. It may have changed since the draft, and it decides
                # which files count.
                source = read_in_repository(
                    draft.name, Path(draft.directory), override, self._settings
                )
                config = source.config if isinstance(source, ModelSource) else draft.config
                mentions = find_mentions(config, listing)
                _require_same(listing, self._list(scope))
                if isinstance(source, BrokenModel):
                    return source
                listed, scope = scope, scope_of(source, override, self._settings)
                if scope == listed:
                    break
                changing = "the configuration"
            except FileChangedError as error:
                changing = _name_of(error.path, listing)
            deadline_s = deadline_s or time.monotonic() + RETRY_LIMIT_S
            if time.monotonic() >= deadline_s:
                raise ShoalError(f"{changing} keeps changing; reload once it is complete")

        _pin_onnx_beside_pinned(listing, files)
        config_json = override.config_json if override else ""
        release, contents = name_release(listing.views, files, config_json)
        self._add_uncounted(listing, files)
        backend_directory = os.path.dirname(os.path.dirname(source.backend_file))
        manifest = Manifest(
            model=draft.name,
            release=release,
            repository=repository,
            real_repository=os.path.dirname(draft.directory),
            config_name=scope.config_name if listing.config_file.startswith("configs/") else "",
            config_json=config_json,
            backend_directory=backend_directory and os.path.realpath(backend_directory),
            environment=listing.environment,
            environment_is_copied=listing.environment_is_copied,
            needs_siblings=_needs_siblings(source, listing),
            contents=contents,
            mentions=mentions,
            folders=sorted(listing.tree.folders),
            files=files,
            links=listing.tree.links,
            exits=listing.tree.exits,
        )
        return Snapshot(manifest, scope, listing)

    def _list(self, scope: ListingScope) -> ModelListing:
        return list_model(scope, self._excluded, self._progress.advance)

    def _read(self, listing: ModelListing) -> dict[str, StoredFile]:
        tree = listing.tree
        self._progress.begin(self._importer.bytes_to_read(tree), len(tree.files))
        if wait_ns := time_to_settle_ns(tree.files):
            time.sleep(wait_ns / 1e9)
        return self._importer.store(tree)

    def _add_uncounted(self, listing: ModelListing, files: dict[str, StoredFile]) -> None:
        """Add the entries that do not count, and bytecode, as far as they are small enough.

        These are optional, so this neither waits for a file to settle nor fails because of one.
        """
        left_bytes, left_files = MAX_UNCOUNTED_TOTAL_BYTES, MAX_UNCOUNTED_TOTAL_FILES
        # Unserved versions are the least likely to be needed, and the oldest of them least of all.
        versions = set(listing.version_names).intersection(listing.uncounted)
        others = [name for name in listing.uncounted if name not in versions]
        for name in (*others, *sorted(versions, key=int, reverse=True)):
            path = f"{listing.real_directory}/{name}"
            limits = min(left_bytes, MAX_UNCOUNTED_BYTES), min(left_files, MAX_UNCOUNTED_FILES)
            if added := self._add_if_small([path], listing, files, *limits):
                left_bytes -= sum(stamp.size_bytes for stamp in added.files.values())
                left_files -= len(added.files) + len(added.folders)
            else:
                listing.tree.exits[path] = path
        self._add_if_small(listing.bytecode, listing, files, 2**63, _MAX_BYTECODE_FILES)

    def _add_if_small(
        self,
        paths: list[str],
        listing: ModelListing,
        files: dict[str, StoredFile],
        max_bytes: int,
        max_files: int,
    ) -> FileTree | None:
        """Add everything under `paths`, or nothing. Returns the tree that was added, if any."""
        walker = TreeWalker(
            listing.real_directory, self._excluded, max_files, self._progress.advance
        )
        try:
            walker.walk((path, path) for path in paths)
            tree = walker.tree
            tree.files = {path: stamp for path, stamp in tree.files.items() if path not in files}
            if sum(stamp.size_bytes for stamp in tree.files.values()) > max_bytes:
                return None
            settled_ns = time.time_ns() - COARSE_TICK_NS
            stored = self._importer.store(tree, essential=False)
        except (TooManyFilesError, FileChangedError, OSError):
            return None
        if any(file.pinned for file in stored.values()):
            return None
        for path, file in stored.items():
            # These files were given no time to settle. A recent stamp could stay the same through
            # another write, so it is not kept.
            is_settled = tree.files[path].ctime_ns < settled_ns
            files[path] = file if is_settled else replace(file, stamp=None)
        whole = listing.tree
        whole.folders |= tree.folders
        whole.links |= {path: to for path, to in tree.links.items() if path not in whole.exits}
        whole.exits |= {path: to for path, to in tree.exits.items() if path not in whole.links}
        return tree


def _needs_siblings(source: ModelSource, listing: ModelListing) -> bool:
    """Whether the model might use a path that leaves its folder.

    A model that is only data cannot. In a large repository, making no links for those saves most of
    the work.
    """
    if source.backend not in _DATA_BACKENDS or source.backend_file:
        return True
    has_library = any(".so" in name for view in listing.views.values() for name in view)
    return has_library or ".." in str(source.config)


def _require_same(before: ModelListing, after: ModelListing) -> None:
    """Raise `FileChangedError`, naming a changed file if it can, unless the listings agree."""
    if before.stamp == after.stamp:
        return
    old, new = before.tree.files, after.tree.files
    changed = (path for path in (*old, *new) if old.get(path) != new.get(path))
    raise FileChangedError(next(changed, before.real_directory))


def _name_of(path: str, listing: ModelListing) -> str:
    """Name a file for an error message, as the model knows it and never by its absolute path."""
    for view in listing.views.values():
        for name, real in view.items():
            if real == path and not name.startswith("/"):
                return name
    if path == listing.real_directory:
        return "its folder"
    if is_within(path, listing.real_directory):
        return os.path.relpath(path, listing.real_directory)
    return os.path.basename(path)


def _pin_onnx_beside_pinned(listing: ModelListing, files: dict[str, StoredFile]) -> None:
    """Pin each .onnx file that has pinned weights beside it.

    ONNX Runtime accepts external weights only if they resolve to the folder that the .onnx file is
    named in, or to the folder that this file resolves to. So if weights stay in the repository, the
    .onnx file must stay there too. And if that file is a link, as in a Hugging Face cache, so must
    the other weights beside its target.
    """
    pinned = [path for path, file in files.items() if file.pinned]
    if not pinned:
        return
    for view in listing.views.values():
        for name, path in view.items():
            if not name.endswith(".onnx") or path not in files:
                continue
            folder = os.path.dirname(path)
            if not any(is_within(one, folder) for one in pinned):
                continue
            named_in = os.path.realpath(os.path.dirname(f"{listing.real_directory}/{name}"))
            beside = [] if named_in == folder else [one for one in files if is_within(one, folder)]
            for one in (path, *beside):
                files[one] = replace(files[one], pinned=True, stamp=listing.tree.files[one])
