"""Makes the paths that leave a model's folder lead to the real file system.

A working folder repeats the whole absolute path of the model's folder. Each folder on that path
holds a link to every other entry of the real one, so `../common` and `dirname(dirname(path))` find
what they would find in the repository.
"""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, islice
from typing import Final

from msgspec import Struct

from shoal.scheduler.store.layout import NO_ROOM, Area, remove

MAX_SIBLINGS = 4096  # In one folder.
_MAX_LISTED: Final = 100_000  # Entries that are read from one folder, to choose those from.
_MAX_POOLED: Final = 50_000


class Ancestor(Struct, eq=False):
    """A folder of a working folder that stands for a real one."""

    path: str
    original: str
    own: frozenset[str]  # The entries that belong to the release.
    linked: frozenset[str] = frozenset()


class Siblings:
    """Safe from any thread.

    A thousand models in one repository need a million links. A symbolic link costs an inode, so
    each is made once, in a pool, and every working folder gets a hard link to it.
    """

    def __init__(self, area: Area) -> None:
        self._area = area
        self._lock = threading.Lock()  # Over the pool.
        self._pool_path = area.temporary_path()
        self._pool: dict[str, str] = {}  # From a link's target to its name in the pool.
        self._numbers = count()
        self._listings: dict[str, frozenset[str]] = {}  # So that equal listings are kept once.

    def link(self, ancestors: Iterable[Ancestor]) -> None:
        """Fill the ancestors of a new working folder. Raises `OSError`."""
        for ancestor in ancestors:
            self._update(ancestor, self._list(ancestor.original))

    def refresh(self, ancestors: Iterable[Ancestor]) -> None:
        """Follow the entries that have come and gone. These must be all the ancestors in use."""
        listings: dict[str, frozenset[str] | None] = {}
        for ancestor in ancestors:
            if ancestor.original not in listings:
                listings[ancestor.original] = self._list(ancestor.original)
            with suppress(OSError):  # The next scan tries again.
                self._update(ancestor, listings[ancestor.original])
        self._listings = {path: names for path, names in listings.items() if names}

    def _list(self, folder: str) -> frozenset[str] | None:
        try:
            with os.scandir(folder) as entries:
                listed = sorted(entry.name for entry in islice(entries, _MAX_LISTED))
        except OSError:
            return None
        names = frozenset(listed[:MAX_SIBLINGS])
        if self._listings.get(folder) != names:
            self._listings[folder] = names
        return self._listings.get(folder, names)

    def _update(self, ancestor: Ancestor, names: frozenset[str] | None) -> None:
        if names is None or names is ancestor.linked:
            return
        prefix = ancestor.original.rstrip("/")
        folder = os.open(ancestor.path, os.O_PATH | os.O_DIRECTORY)
        try:
            for name in ancestor.linked - names - ancestor.own:
                with suppress(OSError):  # The model may have put a file of its own there.
                    if os.readlink(name, dir_fd=folder) == f"{prefix}/{name}":
                        os.unlink(name, dir_fd=folder)
            self._add(names - ancestor.linked - ancestor.own, prefix, folder)
        finally:
            os.close(folder)
        ancestor.linked = names

    def _add(self, names: frozenset[str], prefix: str, folder: int) -> None:
        if not names:
            return
        # Held throughout: threads that took turns at every link would fight over the GIL.
        with self._lock:
            pool = self._open_pool()
            try:
                for name in names:
                    try:
                        self._link(f"{prefix}/{name}", name, pool, folder)
                    except FileExistsError:
                        continue
            finally:
                os.close(pool)

    def _link(self, target: str, name: str, pool: int, folder: int) -> None:
        if (pooled := self._pool.get(target)) is None:
            pooled = str(next(self._numbers))
            os.symlink(target, pooled, dir_fd=pool)
            self._pool[target] = pooled
        try:
            os.link(pooled, name, src_dir_fd=pool, dst_dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            os.symlink(target, name, dir_fd=folder)  # It has too many hard links, or can have none.

    def _open_pool(self) -> int:
        if len(self._pool) > _MAX_POOLED or not self._pool_path.is_dir():
            remove(self._pool_path)
            self._pool.clear()
            self._pool_path.mkdir()
        return os.open(self._pool_path, os.O_PATH | os.O_DIRECTORY)
