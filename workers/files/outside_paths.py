"""Sends a model's file operations outside its own folder to the real file system.

Each folder above a model's working folder is a *stand-in* for a real folder, and holds links to the
real folder's entries. The links are enough to read whatever was there at the last scan. But a file
that the model created in a stand-in would reach the real folder only later, and a file that has
appeared in the real folder since would not be seen. Three mechanisms close that gap:

1. Wrappers around `open` and the functions of `os` replace an outside path with the real path. They
   then update the link, so that native code sees the result too.
2. An audit handler (see `audit`) catches the Python operations that bypass the wrappers. It cannot
   change their path, so it updates the link beforehand.
3. A hook in `sys.path_hooks` does the same for imports, which bypass both.

In a large folder, the release store makes only some of the links. The file operations of native
code cannot be intercepted, so the remaining links are all made as soon as the model loads a native
library or starts a program.
"""

import builtins
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import update_wrapper
from typing import Any, Final, NamedTuple, NoReturn

from shoal.config.model import FolderAbove
from shoal.ipc.sibling_links import add_links, note_write, pool_of
from shoal.workers.files.audit import CHANGE_EVENTS, as_path, on_audit_events, parse_sqlite_database

# The functions of `os` that act on a folder's entry itself, each with the names of its leading
# parameters. An empty name marks a parameter that is not redirected. Functions that only follow a
# link, such as `chmod`, need no wrapper.
_ON_ENTRIES: Final = {
    **dict.fromkeys(("stat", "lstat", "access", "readlink", "open", "mkdir", "mkfifo"), ("path",)),
    **dict.fromkeys(("unlink", "remove", "rmdir"), ("path",)),
    **dict.fromkeys(("rename", "replace", "link"), ("src", "dst")),
    "symlink": ("", "dst"),
}
# Audit events whose first argument is a path that the operation may create or remove.
_CREATING: Final = ("open", "sqlite3.connect", "os.remove")
# Audit events whose first argument is a path that must already exist.
_FOLLOWING: Final = CHANGE_EVENTS | {"os.chdir", "os.listdir", "os.getxattr", "os.listxattr"}
# Audit events after which native code or another program may use the file system.
_NATIVE: Final = frozenset(
    (
        *("import", "ctypes.dlopen", "ctypes.dlsym"),
        *("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork"),
    )
)
# The native code of these packages opens files only through Python, or raises an audit event first.
_WATCHED_PACKAGES: Final = (sys.stdlib_module_names - {"_ssl", "_dbm", "_gdbm"}) | {"numpy"}
_RELATIVE_TO: Final = ("dir_fd", "src_dir_fd", "dst_dir_fd")

# The real functions, saved before the wrappers replace them.
_lstat, _listdir, _symlink, _unlink = os.lstat, os.listdir, os.symlink, os.unlink
_readlink = os.readlink


def redirect_outside_paths(folders: Sequence[FolderAbove]) -> None:
    """Install the wrappers and hooks, for the rest of the process's life."""
    if not folders:
        return
    above = _FoldersAbove(folders)
    for name, parameters in _ON_ENTRIES.items():
        _replace_in_os(_Redirected(getattr(os, name), parameters, above))
    for name in ("listdir", "scandir"):
        _replace_in_os(_RedirectedListing(getattr(os, name), (), above))
    redirected_open = _Redirected(open, ("file",), above)
    redirected_open.__module__ = "io"
    for module in (builtins, io):
        vars(module)["open"] = redirected_open
    on_audit_events((*_CREATING, *_FOLLOWING), above.before_file_operation)
    on_audit_events(_NATIVE, above.before_native_code)
    sys.path_hooks.insert(0, above.path_hook)


def _replace_in_os(function: "_Redirected") -> None:
    function.__module__ = "os"
    setattr(os, function.original.__name__, function)
    for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if function.original in supporting:
            supporting.add(function)


class _OutsidePath(NamedTuple):
    """A path that leaves the release.

    `link` and `target` are empty if the path comes back into the release, as `../common/../m` does.
    """

    link: str  # The entry of a stand-in by which the path leaves.
    target: str  # The same entry in the real folder.
    real: str  # The path to use instead.


class _FoldersAbove:
    """The stand-ins above one working folder. Resolves paths through them, and updates links."""

    def __init__(self, folders: Sequence[FolderAbove]) -> None:
        # For each stand-in: its real folder, and the names in it that belong to the release.
        self._folders = {
            os.fsdecode(one.path): (os.fsdecode(one.original), frozenset(map(os.fsdecode, one.own)))
            for one in folders
        }
        self._top = min(self._folders, key=len)
        self._has_linked_all = False

    def resolve(self, path: object) -> _OutsidePath | None:
        """Return where `path` really leads, or None if it can be used as it is."""
        place, names, came_back = self._walk(path)
        if not names:
            # After following a link out, the kernel's `..` would not come back into the release.
            return _OutsidePath("", "", place) if came_back else None
        original = self._folders[place][0]
        link, target = os.path.join(place, names[0]), os.path.join(original, names[0])
        with suppress(OSError, ValueError):
            if not stat.S_ISLNK(_lstat(link).st_mode):
                return None  # Native code or a child program has made this entry in the stand-in.
        return _OutsidePath(link, target, "/".join((target, *names[1:])))

    def before_file_operation(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Handle what bypasses the wrappers: `io.FileIO`, SQLite, and functions imported earlier.

        A write that stays within the release may still go through a link to an outside file that
        a model wrote before. The release store is told of that through `note_write`.
        """
        if found := self.resolve(arguments[0]):
            self._before_using(found, event, arguments)
        elif _writes(event, arguments) and (path := as_path(arguments[0])) is not None:
            note_write(parse_sqlite_database(path)[0] if event == "sqlite3.connect" else path)

    def before_native_code(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._has_linked_all and _runs_native_code(event, arguments):
            self._link_all()

    def path_hook(self, entry: str) -> NoReturn:
        """Update the links for a new entry of `sys.path`, before an import searches it."""
        if found := self.resolve(entry):
            _update_link(found.link, found.target)
        self.refresh(entry)
        raise ImportError  # This tells Python to try the next hook.

    def _link_all(self) -> None:
        self._has_linked_all = True
        for place, (original, own) in self._folders.items():
            with suppress(OSError):
                missing = set(_listdir(original)).difference(_listdir(place), own)
                add_links(missing, place, original, pool_of(self._top, original))

    def _before_using(self, found: _OutsidePath, event: str, arguments: tuple[Any, ...]) -> None:
        """Make an operation on the stand-in's link have the same effect as on the real path."""
        link, target, real = found
        with suppress(OSError, ValueError):  # The operation itself will report these.
            if event == "os.remove":
                if real == target and arguments[1] in (None, -1):
                    _unlink(target)
            elif event in _FOLLOWING or (event == "open" and not _may_create(arguments[2])):
                _update_link(link, target)
            else:
                # The link may dangle: the operation then creates the real file through it.
                _symlink(target, link)

    def refresh(self, path: object) -> bool:
        """Return whether `path` is a stand-in. If so, first match its links to the real folder."""
        place, names, _ = self._walk(path)
        if names or place not in self._folders:
            return False
        original, own = self._folders[place]
        with suppress(OSError):
            for name in set(_listdir(original)).symmetric_difference(_listdir(place)) - own:
                _update_link(os.path.join(place, name), os.path.join(original, name))
        return True

    def _walk(self, path: object) -> tuple[str, list[str], bool]:
        """Follow `path` for as long as it stays within the release.

        Return the place reached, the remaining names of the path, and whether the path left the
        release and came back on the way. No remaining names means that the path ends inside the
        release, or has nothing to do with it.
        """
        if (text := as_path(path)) is None:
            return "", [], False
        if not text.startswith("/"):
            try:
                text = f"{os.getcwd()}/{text}"
            except OSError:
                return "", [], False
        if not text.startswith(f"{self._top}/") and text != self._top:
            return "", [], False
        place, names = self._top, text[len(self._top) :].split("/")
        came_back = False
        while names:
            folder, name, steps = self._folders.get(place), names[0], 1
            if name == "..":
                place = os.path.dirname(place if folder else os.path.realpath(place))
            elif name in ("", "."):
                pass
            elif folder is None or name in folder[1]:
                place = f"{place}/{name}"
            elif not (steps := _steps_to_return(folder[0], names)):
                break
            names, came_back = names[steps:], came_back or steps > 1
        return place, names, came_back


def _writes(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "open":
        return bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    return event in ("sqlite3.connect", "os.truncate")


def _may_create(flags: int) -> bool:
    """Whether an `open` with these flags may create a file through a link. `O_EXCL` may not."""
    return bool(flags & os.O_CREAT and not flags & os.O_EXCL)


def _runs_native_code(event: str, arguments: tuple[Any, ...]) -> bool:
    """An import does so only for an extension module, the one kind whose event names a file."""
    if event != "import":
        return True
    return arguments[1] is not None and arguments[0].partition(".")[0] not in _WATCHED_PACKAGES


def _steps_to_return(folder: str, names: list[str]) -> int:
    """Count the `names` that lead out of a real folder and back, as `common/..` does, if any."""
    for count, name in enumerate(names, 1):
        if name == "..":
            with suppress(OSError, ValueError):
                if os.path.samefile(os.path.join(folder, *names[:count]), folder):
                    return count
    return 0


def _update_link(link: str, target: str) -> None:
    """Make the link if its target exists, and remove it if the target does not."""
    with suppress(OSError, ValueError):  # Most often the link is already right.
        try:
            _lstat(target)
        except FileNotFoundError:
            if _readlink(link) == target:
                _unlink(link)
        else:
            _symlink(target, link)


class _Redirected:
    """Wraps a file function, and calls it with the real path in place of an outside one.

    This is an object because a plain function would become a bound method wherever a class keeps
    `open` or `os.stat` as an attribute. The built-in functions that it replaces do not.
    """

    def __init__(
        self, original: Callable[..., Any], parameters: tuple[str, ...], above: _FoldersAbove
    ) -> None:
        update_wrapper(self, original)
        self.original = original
        self._parameters = parameters
        self._above = above

    def __reduce__(self) -> str:
        return self.original.__name__

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if options and any(options.get(name) is not None for name in _RELATIVE_TO):
            return self.original(*arguments, **options)
        given, links = list(arguments), []
        for position, name in enumerate(self._parameters):
            path = given[position] if position < len(given) else options.get(name)
            if name and (found := self._above.resolve(path)):
                links.append((found.link, found.target))
                real = os.fsencode(found.real) if isinstance(path, bytes) else found.real
                if position < len(given):
                    given[position] = real
                else:
                    options[name] = real
        try:
            return self.original(*given, **options)
        finally:
            for link, target in links:
                _update_link(link, target)


class _RedirectedListing(_Redirected):
    """Wraps `listdir` or `scandir`, and updates a stand-in's links before it is listed.

    The path is not replaced, so that the paths of the entries still lead into the release.
    """

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        path = arguments[0] if arguments else options.get("path", ".")
        if found := self._above.resolve(path):
            _update_link(found.link, found.target)
        is_stand_in = self._above.refresh(path)
        listing = self.original(*arguments, **options)
        return _ScandirResult(listing) if is_stand_in and not isinstance(listing, list) else listing


class _RealDirEntry:
    """Like `os.DirEntry`, but of the real entry, so that `rglob` does not skip it as a link."""

    def __init__(self, entry: os.DirEntry[str]) -> None:
        self.name, self.path = entry.name, entry.path

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _ScandirResult(Iterator[_RealDirEntry]):
    """What `os.scandir` returns for a stand-in."""

    def __init__(self, listing: Iterator[os.DirEntry[str]]) -> None:
        self._entries = map(_RealDirEntry, list(listing))

    def __next__(self) -> _RealDirEntry:
        return next(self._entries)

    def __enter__(self) -> "_ScandirResult":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """The real iterator was read to its end in `__init__`, which closed it."""
