"""Makes the paths that leave a model's folder lead to the real file system.

A working folder repeats the whole absolute path of the model's folder. Each folder on that path
holds links to the other entries of the real one, so `../common` and `dirname(dirname(path))` find
what they would find in the repository.

A thousand models in one repository would need a million links, and few models use any. So only
`MAX_SIBLINGS` are made in advance in each folder. A worker adds the others when its model may need
them: see `shoal.workers.process.outside_paths`.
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
from shoal.scheduler.store.layout import remove

MAX_SIBLINGS = 128
_MAX_LISTED: Final = 100_000  # Entries that are read from one folder, to choose those from.


class Ancestor(Struct, eq=False):
    """A folder of a working folder that stands for a real one."""

    path: str
    original: str
    own: set[str]  # The entries that belong to the release, and those that its model has made.
    pool: str  # Of its links.
    listed: frozenset[str] = frozenset()  # The real folder's entries when it was last updated.


class Siblings:
    """Safe from any thread."""

    def __init__(self) -> None:
        self.models: frozenset[str] = frozenset()  # In a large folder, these get no link.
        self._lock = threading.Lock()  # Threads that took turns at links would fight over the GIL.
        self._listings: dict[str, frozenset[str]] = {}  # So that equal listings are kept once.
        self._pools: set[str] = set()

    def link(self, ancestors: Iterable[Ancestor]) -> None:
        """Fill the ancestors of a new working folder. Raises `OSError`."""
        with self._lock:
            for ancestor in ancestors:
                self._add_links(ancestor, self._list(ancestor.original))

    def refresh(self, ancestors: Iterable[Ancestor]) -> bool:
        """Follow the entries that have come and gone. These must be all the ancestors in use.

        Returns whether a link was removed.
        """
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
            new = frozenset(heapq.nsmallest(MAX_SIBLINGS, new - self.models))
        self._pools.add(ancestor.pool)
        add_links(new, ancestor.path, ancestor.original, ancestor.pool)
        ancestor.listed = names
