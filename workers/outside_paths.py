"""Sends a model's file operations outside its own folder to the real file system.

The folders above a model's working folder are stand-ins, with a link for each entry of the real
ones. Links are enough to read what was there at the last scan. But a file that a model created in a
stand-in would be lost with it, and one that appeared in the real folder since would not be seen. So
Python's file functions are given the real path, and the link follows, for native code.
"""

import builtins
import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import update_wrapper
from typing import Any, Final

from shoal.config.model import FolderAbove

# Functions of `os` that act on an entry of a folder, and the positions of their path arguments.
# Those that only follow a link, such as `chmod`, need no help.
_ON_ENTRIES: Final = {
    **dict.fromkeys(("stat", "lstat", "access", "readlink", "open", "mkdir", "mkfifo"), (0,)),
    **dict.fromkeys(("unlink", "remove", "rmdir"), (0,)),
    **dict.fromkeys(("rename", "replace", "link"), (0, 1)),
    "symlink": (1,),
}
_RELATIVE_TO: Final = ("dir_fd", "src_dir_fd", "dst_dir_fd")

_lstat, _listdir, _symlink, _unlink = os.lstat, os.listdir, os.symlink, os.unlink
_readlink = os.readlink


def redirect_outside_paths(folders: Sequence[FolderAbove]) -> None:
    if not folders:
        return
    above = _FoldersAbove(folders)
    for name, positions in _ON_ENTRIES.items():
        _replace_in_os(_Redirected(getattr(os, name), positions, above))
    for name in ("listdir", "scandir"):
        _replace_in_os(_Listing(getattr(os, name), (0,), above))
    redirected_open = _Redirected(open, (0,), above)
    redirected_open.__module__ = "io"
    for module in (builtins, io):
        vars(module)["open"] = redirected_open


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

    def outside(self, path: object) -> tuple[str, str, str] | None:
        """If `path` leaves the release: the link that it passes, its target, and the real path."""
        place, names = self._walk(path)
        if not names:
            return None
        original = self._folders[place][0]
        link, target = os.path.join(place, names[0]), os.path.join(original, names[0])
        return link, target, "/".join((target, *names[1:]))

    def refresh(self, path: object) -> None:
        """If `path` is a stand-in, give it the entries that the real folder has now."""
        place, names = self._walk(path)
        if names or place not in self._folders:
            return
        original, own = self._folders[place]
        with suppress(OSError):
            for name in set(_listdir(original)).symmetric_difference(_listdir(place)) - own:
                _update_link(os.path.join(place, name), os.path.join(original, name))

    def _walk(self, path: object) -> tuple[str, list[str]]:
        """Follows `path` while it is within the release. Returns that place, and the rest."""
        if not isinstance(path, str | bytes | os.PathLike):
            return "", []
        text = os.fsdecode(path)
        if not text.startswith("/"):
            try:
                text = f"{os.getcwd()}/{text}"
            except OSError:
                return "", []
        if not text.startswith(f"{self._top}/") and text != self._top:
            return "", []
        place, names = self._top, text[len(self._top) :].split("/")
        for index, name in enumerate(names):
            folder = self._folders.get(place)
            if name == "..":
                place = os.path.dirname(place if folder else os.path.realpath(place))
            elif name not in ("", "."):
                if folder and name not in folder[1]:
                    return place, names[index:]
                place = f"{place}/{name}"
        return place, []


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
        self, original: Callable[..., Any], positions: tuple[int, ...], above: _FoldersAbove
    ) -> None:
        update_wrapper(self, original)
        self.original = original
        self._positions = positions
        self._above = above

    def __reduce__(self) -> str:
        return self.original.__name__

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if options and any(options.get(name) is not None for name in _RELATIVE_TO):
            return self.original(*arguments, **options)
        given, links = list(arguments), []
        for position in self._positions:
            if position < len(given) and (found := self._above.outside(given[position])):
                link, target, real = found
                links.append((link, target))
                given[position] = os.fsencode(real) if isinstance(given[position], bytes) else real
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
        else:
            self._above.refresh(path)
        return self.original(*arguments, **options)
