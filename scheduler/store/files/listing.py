"""Lists the files of a model with `stat` alone, without opening any.

A listing describes the files in two ways. The `FileTree` says where each one really is, so that a
working folder can be given the same shape, links included. The *views* say what the model sees
under each relative path, following links, so that two releases can be compared wherever their files
are. There is a view for each served version, one for the configuration, and one for the files that
all versions share.

A file *counts* if it is in a view. A change to such a file makes a new release.
"""

import hashlib
import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from msgspec import Struct

from shoal.config.files import config_file
from shoal.config.repository.versions import is_shared_by_versions, is_version
from shoal.errors import ShoalError
from shoal.scheduler.store.disk.layout import TEMPORARY_PREFIX

MAX_FILES = 500_000  # The limit for one model. It includes folders and links.

# The keys of the two views that belong to no version. A version's key is its number.
CONFIG: Final = "config"
SHARED: Final = "shared"

# Maps each relative path to the real path of its file. Anything else that counts, such as a
# dangling link, maps to a note that does not start with a slash.
View = dict[str, str]


class Stamp(NamedTuple):
    """What `stat` says about a file, used to tell without reading it whether it has changed.

    No program can hide a write by restoring the stamp, because none can set `ctime_ns`.
    """

    device: int
    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(
            status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )


class ListingScope(Struct, frozen=True):
    """What a model's configuration says about which files count."""

    directory: str  # The model's folder, under the resolved path of its repository.
    versions: tuple[int, ...]  # The versions that are served.
    config_name: str
    overridden: bool  # Whether a load request gave the configuration.
    model_files: tuple[str, ...]  # Relative to each version's folder.
    label_files: tuple[str, ...]
    environment: str  # The folder or archive of its Python environment. Empty if it has none.
    backend_file: str  # Where `--backend-directory` has the backend's code, or would have it.
    uses_backend_file: bool


class FileTree(Struct):
    """The real places of a model's files. Every key is an absolute path with no link above it."""

    folders: set[str] = set()  # The folders whose entries were all listed.
    files: dict[str, Stamp] = {}
    executables: set[str] = set()
    links: dict[str, str] = {}  # Each link whose target is copied too, with that target.
    # The entries that lead out of the release, each with its real target. The working folder gets a
    # link to that target instead of a copy.
    exits: dict[str, str] = {}


class ModelListing(Struct):
    """All that `list_model` found out about one model's files."""

    tree: FileTree
    views: dict[str, View]
    real_directory: str  # The model's folder, with every link resolved.
    config_file: str  # Relative to the model's folder. Empty if no file is in use.
    # The real path of the model's Python environment. For an archive, the last part of the path may
    # still be a link. Empty if the model has no environment.
    environment: str
    environment_is_copied: bool
    version_names: tuple[str, ...]  # Every version folder, whether it is served or not.
    uncounted: list[str]  # The entries of the model's folder that do not count.
    bytecode: list[str]  # The `__pycache__` folders of an environment in the model's folder.
    stamp: str  # A hash that changes whenever a file that counts is changed, added or removed.


class Excluded(Struct, frozen=True):
    """What is never part of a release, even if a link of the model leads there."""

    folders: Sequence[str]  # The store's own folders.
    is_output: Callable[[str], bool]  # Whether a model wrote the file: see `write_back.outputs`.
    # Files that have since become outputs are still listed if they are here, with these earlier
    # stamps. The listing can then be compared with one from before the model wrote to them.
    earlier: Mapping[str, Stamp] = {}


class TooManyFilesError(ShoalError):
    pass


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class TreeWalker:
    """Walks folders and follows links, adding all that it finds to one `FileTree`.

    `tick` is called for every entry, and may raise to stop the walk.
    """

    def __init__(
        self,
        real_directory: str,
        excluded: Excluded,
        max_files: int,
        tick: Callable[[], None],
        environment: str = "",
    ) -> None:
        self.tree = FileTree()
        self.bytecode: list[str] = []
        self._top = real_directory
        self._excluded = excluded
        self._stores = frozenset(excluded.folders)
        self._environment = environment  # The real path of the environment, if that is a folder.
        self._max_files = max_files
        self._count = 0
        self._tick = tick

    def walk(self, starts: Iterable[tuple[str, str]]) -> View:
        """List everything at or under `starts`. Each is a name in the view, and a path."""
        view: View = {}
        entered = {self._top: "."}
        waiting = deque(starts)
        while waiting:
            name, path = waiting.popleft()
            try:
                self._visit(name, path, view, entered, waiting)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # If the model needs this file, its load will report the error.
                self.tree.exits[path] = path
                view[name] = "unreadable"
        return view

    def start_at(self, relative: str) -> tuple[str, str]:
        """Turn a path in the model's folder into a start for `walk`, recording links on the way."""
        folder = self._top
        *steps, last = relative.split("/")
        for step in steps:
            path = os.path.normpath(f"{folder}/{step}")
            folder = os.path.realpath(path)
            if folder != path:
                self.tree.links[path] = folder
        return relative, os.path.normpath(f"{folder}/{last}")

    def _visit(
        self,
        name: str,
        path: str,
        view: View,
        entered: dict[str, str],
        waiting: deque[tuple[str, str]],
    ) -> None:
        self._tick()
        status = os.lstat(path)
        if path in self._stores:
            self.tree.exits[path] = path
        elif not stat.S_ISDIR(status.st_mode) and self._excluded.is_output(path):
            if stamp := self._excluded.earlier.get(path):
                view[name], self.tree.files[path] = path, stamp
            else:
                self.tree.exits[path] = path
        elif stat.S_ISLNK(status.st_mode):
            target = os.path.realpath(path)
            if note := self._reason_to_stop(path, target):
                # A link to a file that the model has yet to write must stay in its own folder.
                stays = note == "dangling" and is_within(target, self._top)
                (self.tree.links if stays else self.tree.exits)[path] = target
                view[name] = note
            else:
                self.tree.links[path] = target
                waiting.appendleft((name, target))
        elif stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK, effective_ids=True):
            view[name] = path
            self.tree.files[path] = Stamp.of(status)
            if status.st_mode & 0o111:
                self.tree.executables.add(path)
        elif not stat.S_ISDIR(status.st_mode):
            self.tree.exits[path] = path
            view[name] = "unreadable"
        elif path in entered:
            view[name] = f"same as {entered[path]}"
        else:
            entered[path] = name
            waiting += ((f"{name}/{one}", f"{path}/{one}") for one in self.entries(path))

    def entries(self, folder: str) -> list[str]:
        """The names in a folder, without bytecode and the store's own temporary files."""
        names = []
        with os.scandir(folder) as entries:
            for entry in entries:
                self._count += 1
                if self._count > self._max_files:
                    raise TooManyFilesError(f"it has over {self._max_files:,} files")
                if _is_temporary(entry.name):
                    continue
                # Bytecode is left out. Python trusts it if the source has the same size and time,
                # so it could hide a change.
                if entry.name != "__pycache__":
                    names.append(entry.name)
                elif self._is_in_environment(folder):
                    self.bytecode.append(entry.path)
        self.tree.folders.add(folder)
        return sorted(names)

    def _reason_to_stop(self, link: str, target: str) -> str | None:
        """Why a link must not be followed, as a note for the view. None if it may be."""
        if not os.path.exists(target):
            return "dangling"
        if target != self._top and is_within(self._top, target):
            return "ancestor"
        if not self._stores.isdisjoint(with_parents(target)):
            return "store"
        if not is_within(target, self._top) and (
            target == self._environment or self._is_in_environment(link)
        ):
            # An environment outside the model's folder, or the Python that an environment was made
            # from, belongs to the machine and is not copied.
            return f"installed at {target}"
        return None

    def _is_in_environment(self, path: str) -> bool:
        return bool(self._environment) and is_within(path, self._environment)


def list_model(
    scope: ListingScope, excluded: Excluded, tick: Callable[[], None] = lambda: None
) -> ModelListing:
    """List a model's files. Raises `TooManyFilesError`, or `OSError` for an unreadable folder."""
    top = os.path.realpath(scope.directory)
    is_folder = os.path.isdir(scope.environment)
    environment = os.path.realpath(scope.environment) if is_folder else ""
    walker = TreeWalker(top, excluded, MAX_FILES, tick, environment)
    if top != scope.directory:
        walker.tree.links[scope.directory] = top
    names = walker.entries(top)
    shared_names = [name for name in names if is_shared_by_versions(Path(top, name))]
    on_disk = config_file(Path(top), scope.config_name)
    in_use = "" if scope.overridden else on_disk or ""

    starts = [walker.start_at(name) for name in (*shared_names, *scope.label_files)]
    if scope.uses_backend_file:
        starts.append(("/backend", _resolve_parent(os.path.dirname(scope.backend_file))))
    if is_folder:
        is_copied = environment != top and is_within(environment, top)
    else:
        is_copied = os.path.isfile(scope.environment)
        environment = _resolve_parent(scope.environment) if is_copied else scope.environment
    if is_copied:
        starts.append(("/environment", environment))
    views = {SHARED: walker.walk(starts)}
    if is_folder and not is_copied:
        # The folder is identified by its inode. Its time would change whenever anything is put in
        # it, even a cache.
        inode = os.stat(environment).st_ino
        views[SHARED]["/environment"] = f"installed at {environment}, inode {inode}"

    views[CONFIG] = walker.walk([walker.start_at(in_use)] if in_use else [])
    for version in map(str, scope.versions):
        # A model's file may be in another version's folder.
        outside = [f"{version}/{name}" for name in scope.model_files if ".." in name.split("/")]
        views[version] = walker.walk(map(walker.start_at, (version, *outside)))

    # These two files decide how the configuration is read, even when they are not in the release.
    deciding = [_stamp_of(f"{top}/{on_disk}") if on_disk else None, _stamp_of(scope.backend_file)]
    counted = {*shared_names, *map(str, scope.versions), in_use}
    return ModelListing(
        tree=walker.tree,
        views=views,
        real_directory=top,
        config_file=in_use,
        environment=environment,
        environment_is_copied=is_copied,
        version_names=tuple(name for name in names if is_version(Path(top, name))),
        uncounted=[name for name in names if name not in counted],
        bytecode=walker.bytecode,
        stamp=_hash_listing(walker.tree, views, deciding),
    )


def with_parents(path: str) -> Iterator[str]:
    """Yield a path, and then each folder above it except the root."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def _is_temporary(name: str) -> bool:
    """Whether a name is that of a copy that the write-back has not finished."""
    return name.startswith(TEMPORARY_PREFIX) and len(name) == len(TEMPORARY_PREFIX) + 16


def _resolve_parent(path: str) -> str:
    """`path` with every link resolved, except in its last part."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _stamp_of(path: str) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))
    except (OSError, ValueError):
        return None


def _hash_listing(tree: FileTree, views: dict[str, View], deciding: list[Stamp | None]) -> str:
    digest = hashlib.sha256(ascii(deciding).encode())
    for view in views.values():
        for name, path in view.items():
            digest.update(ascii((name, path, *tree.files.get(path, ()))).encode())
    return digest.hexdigest()
