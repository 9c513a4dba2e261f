"""Makes the paths that leave a model's folder lead to the real file system.

A working folder repeats the whole absolute path of the model's folder. Each folder on that path, an
`Ancestor`, holds links to the other entries of the real folder, its *siblings*. So `../common` and
`dirname(dirname(path))` find what they would find in the repository.

A thousand models in one repository would need a million links, and few models use any. So only
`MAX_SIBLINGS` are made in advance in each folder. A worker adds the others when its model may need
them: see `shoal.workers.files.outside_paths`.
"""

import heapq
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Final

from msgspec import Struct

from shoal.ipc.sibling_links import add_links
from shoal.scheduler.store.disk.layout import remove

MAX_SIBLINGS = 128
_MAX_LISTED: Final = 100_000  # At most this many entries are read from one real folder.


class Ancestor(Struct, eq=False):
    """A folder at `path` in a working folder, which stands in for the real folder `original`."""

    path: str
    original: str
    own: set[str]  # The entries that belong to the release, and those that its model has made.
    pool: str  # The folder that its links are hard-linked from: see `shoal.ipc.sibling_links`.
    listed: frozenset[str] = frozenset()  # The real folder's entries when it was last updated.


class SiblingLinker:
    """Creates the links in ancestors, and keeps them up to date. Safe from any thread."""

    def __init__(self) -> None:
        # The names of all models. In a folder with too many entries, these get no link.
        self._models: frozenset[str] = frozenset()
        # One thread makes links at a time. Several would only slow each other down, by contending
        # for the GIL.
        self._lock = threading.Lock()
        # The last listing of each real folder. Ancestors share the object, which saves memory and
        # lets `is` show that nothing has changed.
        self._listings: dict[str, frozenset[str]] = {}
        self._pools: set[str] = set()

    def link(self, ancestors: Iterable[Ancestor]) -> None:
        """Create the links in the ancestors of a new working folder. Raises `OSError`."""
        with self._lock:
            for ancestor in ancestors:
                self._add_links(ancestor, self._list(ancestor.original))

    def refresh(self, ancestors: Iterable[Ancestor], models: Iterable[str]) -> bool:
        """Add and remove links to match the real folders. Returns whether any was removed.

        `ancestors` must be all those in use, because the pools of any others are deleted. `models`
        names every model in the repositories.
        """
        self._models = frozenset(models)
        has_removed = False
        listings: dict[str, frozenset[str] | None] = {}
        pools = set()
        with self._lock:
            for ancestor in ancestors:
                pools.add(ancestor.pool)
                if ancestor.original not in listings:
                    listings[ancestor.original] = self._list(ancestor.original)
                with suppress(OSError):  # The next scan tries again.
                    has_removed |= self._remove_links(ancestor, listings[ancestor.original])
                    self._add_links(ancestor, listings[ancestor.original])
            self._listings = {path: names for path, names in listings.items() if names}
            unused, self._pools = self._pools - pools, pools
        for pool in unused:
            remove(pool)
        return has_removed

    def _list(self, folder: str) -> frozenset[str] | None:
        try:
            with os.scandir(folder) as entries:
                names = frozenset([entry.name for entry in islice(entries, _MAX_LISTED)])
        except OSError:
            return None
        if self._listings.get(folder) != names:
            self._listings[folder] = names
        return self._listings[folder]

    def _remove_links(self, ancestor: Ancestor, names: frozenset[str] | None) -> bool:
        if names is None or names is ancestor.listed:
            return False
        prefix, gone = ancestor.original.rstrip("/"), ancestor.listed - names - ancestor.own
        for name in gone:
            for link in (f"{ancestor.path}/{name}", f"{ancestor.pool}/{name}"):
                with suppress(OSError):  # The model may have put a file of its own there.
                    if os.readlink(link) == f"{prefix}/{name}":
                        os.unlink(link)
        return bool(gone)

    def _add_links(self, ancestor: Ancestor, names: frozenset[str] | None) -> None:
        if names is None or names is ancestor.listed:
            return
        new = names - ancestor.listed - ancestor.own
        if len(new) > MAX_SIBLINGS:
            new = frozenset(heapq.nsmallest(MAX_SIBLINGS, new - self._models))
        self._pools.add(ancestor.pool)
        add_links(new, ancestor.path, ancestor.original, ancestor.pool)
        ancestor.listed = names
