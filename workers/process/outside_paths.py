"""Sends a model's file operations outside its own folder to the real file system.

The folders above a model's working folder are stand-ins, with links to the entries of the real
ones. Links are enough to read what was there at the last scan. But a file that a model created in a
stand-in would reach the real folder only later, and one that appeared there since would not be
seen. So Python's file functions are given the real path, and the link follows, for native code.

In a large folder, the release store makes only some of the links. Native code cannot be watched, so
the rest are made as soon as the model loads a library or starts a program.
"""

import builtins
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import update_wrapper
from typing import Any, Final, NoReturn
from urllib.parse import unquote, urlsplit

from shoal.config.model import FolderAbove
from shoal.ipc.sibling_links import add_links, note_write, pool_of

# Functions of `os` that act on an entry of a folder, and their leading parameters that are paths.
# Those that only follow a link, such as `chmod`, need no help.
_ON_ENTRIES: Final = {
    **dict.fromkeys(("stat", "lstat", "access", "readlink", "open", "mkdir", "mkfifo"), ("path",)),
    **dict.fromkeys(("unlink", "remove", "rmdir"), ("path",)),
    **dict.fromkeys(("rename", "replace", "link"), ("src", "dst")),
    "symlink": ("", "dst"),
}
# Audit events whose first argument is a path that may be created, or one that must exist.
_CREATING: Final = ("open", "sqlite3.connect", "os.remove")
_FOLLOWING: Final = frozenset(
    (
        *("os.chdir", "os.chmod", "os.chown", "os.truncate", "os.utime", "os.listdir"),
        *("os.getxattr", "os.listxattr", "os.removexattr", "os.setxattr"),
    )
)
_NATIVE: Final = frozenset(
    (
        *("import", "ctypes.dlopen", "ctypes.dlsym"),
        *("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork"),
    )
)
_AUDITED: Final = frozenset((*_CREATING, *_FOLLOWING, *_NATIVE))
# Their native code opens files only through Python, or raises an audit event first.
_WATCHED_PACKAGES: Final = (sys.stdlib_module_names - {"_ssl", "_dbm", "_gdbm"}) | {"numpy"}
_RELATIVE_TO: Final = ("dir_fd", "src_dir_fd", "dst_dir_fd")

_lstat, _listdir, _symlink, _unlink = os.lstat, os.listdir, os.symlink, os.unlink
_readlink = os.readlink


def redirect_outside_paths(folders: Sequence[FolderAbove]) -> None:
    if not folders:
        return
    above = _FoldersAbove(folders)
    for name, parameters in _ON_ENTRIES.items():
        _replace_in_os(_Redirected(getattr(os, name), parameters, above))
    for name in ("listdir", "scandir"):
        _replace_in_os(_Listing(getattr(os, name), (), above))
    redirected_open = _Redirected(open, ("file",), above)
    redirected_open.__module__ = "io"
    for module in (builtins, io):
        vars(module)["open"] = redirected_open
    sys.addaudithook(above.audit)
    sys.path_hooks.insert(0, above.before_searching)


def _replace_in_os(function: "_Redirected") -> None:
    function.__module__ = "os"
    setattr(os, function.original.__name__, function)
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if function.original in able:
            able.add(function)


class _FoldersAbove:
    def __init__(self, folders: Sequence[FolderAbove]) -> None:
        self._folders = {
            os.fsdecode(one.path): (os.fsdecode(one.original), frozenset(map(os.fsdecode, one.own)))
            for one in folders
        }
        self._top = min(self._folders, key=len)
        self._has_linked_all = False

    def outside(self, path: object) -> tuple[str, str, str] | None:
        """If `path` leaves the release: the link that it passes, its target, and the real path."""
        place, names, came_back = self._walk(path)
        if not names:
            return ("", "", place) if came_back else None  # The kernel would not come back here.
        original = self._folders[place][0]
        link, target = os.path.join(place, names[0]), os.path.join(original, names[0])
        with suppress(OSError, ValueError):
            if not stat.S_ISLNK(_lstat(link).st_mode):
                return None  # Native code or a child program has made it here.
        return link, target, "/".join((target, *names[1:]))

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """For what passes the wrappers by: `io.FileIO`, SQLite, and functions imported earlier."""
        if event not in _AUDITED:  # This runs for every event in the process, even `id()`.
            return
        if event in _NATIVE:
            if not self._has_linked_all and _runs_native_code(event, arguments):
                self._link_all()
        elif found := self.outside(arguments[0]):
            self._before_using(found, event, arguments)
        elif _writes(event, arguments) and isinstance(arguments[0], str | bytes | os.PathLike):
            note_write(_path_in(event, os.fsdecode(arguments[0])))

    def before_searching(self, entry: str) -> NoReturn:
        """A hook for each new entry of `sys.path`, because imports pass the wrappers by too."""
        if found := self.outside(entry):
            _update_link(*found[:2])
        self.refresh(entry)
        raise ImportError  # The next hook deals with it.

    def _link_all(self) -> None:
        self._has_linked_all = True
        for place, (original, own) in self._folders.items():
            with suppress(OSError):
                missing = set(_listdir(original)).difference(_listdir(place), own)
                add_links(missing, place, original, pool_of(self._top, original))

    def _before_using(
        self, found: tuple[str, str, str], event: str, arguments: tuple[Any, ...]
    ) -> None:
        link, target, real = found
        with suppress(OSError, ValueError):  # The operation itself will report these.
            if event == "os.remove":
                if real == target and arguments[1] in (None, -1):
                    _unlink(target)
            elif event in _FOLLOWING or (event == "open" and not _may_create(arguments[2])):
                _update_link(link, target)
            else:
                _symlink(target, link)  # Even if it dangles: the file is then created through it.

    def refresh(self, path: object) -> bool:
        """If `path` is a stand-in, give it the entries that the real folder has, and say so."""
        place, names, _ = self._walk(path)
        if names or place not in self._folders:
            return False
        original, own = self._folders[place]
        with suppress(OSError):
            for name in set(_listdir(original)).symmetric_difference(_listdir(place)) - own:
                _update_link(os.path.join(place, name), os.path.join(original, name))
        return True

    def _walk(self, path: object) -> tuple[str, list[str], bool]:
        """Follows `path` while it is within the release.

        Returns that place, the rest of the path, and whether it went out and came back on the way.
        """
        if not isinstance(path, str | bytes | os.PathLike):
            return "", [], False
        text = os.fsdecode(path)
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


def _path_in(event: str, name: str) -> str:
    is_address = event == "sqlite3.connect" and name.startswith("file:")
    return unquote(urlsplit(name).path) if is_address else name


def _may_create(flags: int) -> bool:
    """Through a link, which `O_EXCL` does not follow."""
    return bool(flags & os.O_CREAT and not flags & os.O_EXCL)


def _runs_native_code(event: str, arguments: tuple[Any, ...]) -> bool:
    """Only the import of an extension module names a file."""
    if event != "import":
        return True
    return arguments[1] is not None and arguments[0].partition(".")[0] not in _WATCHED_PACKAGES


def _steps_to_return(folder: str, names: list[str]) -> int:
    """How many of `names` lead out of a real folder and back, as `common/..` does. 0 if none do."""
    for count, name in enumerate(names, 1):
        if name == "..":
            with suppress(OSError, ValueError):
                if os.path.samefile(os.path.join(folder, *names[:count]), folder):
                    return count
    return 0


def _update_link(link: str, target: str) -> None:
    with suppress(OSError, ValueError):  # Most often, it is as it should be.
        try:
            _lstat(target)
        except FileNotFoundError:
            if _readlink(link) == target:
                _unlink(link)
        else:
            _symlink(target, link)


class _Redirected:
    """Not a function, which would turn into a method where a class keeps `open` or `os.stat`."""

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
            if name and (found := self._above.outside(path)):
                links.append(found[:2])
                real = os.fsencode(found[2]) if isinstance(path, bytes) else found[2]
                if position < len(given):
                    given[position] = real
                else:
                    options[name] = real
        try:
            return self.original(*given, **options)
        finally:
            for link, target in links:
                _update_link(link, target)


class _Listing(_Redirected):
    """Lists the path as given, so that the entries' paths still lead into the release."""

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        path = arguments[0] if arguments else options.get("path", ".")
        if found := self._above.outside(path):
            _update_link(*found[:2])
        is_stand_in = self._above.refresh(path)
        listing = self.original(*arguments, **options)
        return _Entries(listing) if is_stand_in and not isinstance(listing, list) else listing


class _Entry:
    """Like `os.DirEntry`, but of the real entry, so that `rglob` does not take it for a link."""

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


class _Entries(Iterator[_Entry]):
    """Like what `os.scandir` returns."""

    def __init__(self, listing: Iterator[os.DirEntry[str]]) -> None:
        self._entries = map(_Entry, list(listing))

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """It was read to its end at once, which closed it."""
