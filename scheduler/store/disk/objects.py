"""The store's *objects*: files named by the SHA-256 of their content, and the room left for more.

Objects are reference-counted. One exists for as long as a release, or a snapshot that is under way,
holds it.
"""

import hashlib
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec import Struct

from shoal.scheduler.store.disk.layout import StoreArea, remove

# Up to this size, a file is read whole, and each working folder has a copy of its own.
SMALL_BYTES: Final = 1 << 20
_MAX_KEEP_FREE_BYTES: Final = 2 << 30  # The store leaves 5% of its disk free, but at most this.
SPARE_BUDGET_BYTES: Final = 64 << 20  # The limit on the objects in the spare area.

_DIGEST: Final = re.compile(r"[0-9a-f]{64}")


class _Object(Struct, frozen=True, gc=False):
    size_bytes: int
    in_spare: bool


def object_mtime_s(digest: str) -> int:
    """The modification time that an object is given, which is between 2001 and 2010.

    Any write replaces it with the current time, so `stat` is enough to find a damaged object.
    """
    return 10**9 + int(digest[:7], 16)


class ObjectStore:
    """The index of objects, with their holds and the budget. Safe from any thread.

    Objects are in the `main` area. The `spare` area takes small ones when that disk is full.
    """

    def __init__(self, main: StoreArea, spare: StoreArea, budget_bytes: int) -> None:
        self.main, self.spare = main, spare
        disk = os.statvfs(main.path)
        disk_bytes = disk.f_blocks * disk.f_frsize
        self.budget_is_explicit = budget_bytes > 0
        self.budget_bytes = budget_bytes or disk_bytes // 4
        self._keep_free_bytes = min(disk_bytes // 20, _MAX_KEEP_FREE_BYTES)
        self.lock = threading.RLock()
        self.used_bytes = self.spare_used_bytes = 0
        self.missing: set[str] = set()  # The digests that are held but have no object.
        self._reserved_bytes = 0  # The room set aside for copies that are under way.
        self._objects: dict[str, _Object] = {}
        self._sizes: Counter[int] = Counter()  # How many objects there are of each size.
        self._holds: Counter[str] = Counter()  # The reference count of each digest.

    def adopt(self) -> None:
        """At start, index the objects that a release holds, and remove all others."""
        with self.lock:
            for path in self.main.objects.iterdir():
                if path.name in self._holds and _DIGEST.fullmatch(path.name):
                    self._index(path.name, _Object(path.lstat().st_size, in_spare=False))
                else:
                    remove(path)

    def hold(self, digests: Iterable[str]) -> None:
        with self.lock:
            for digest in digests:
                self._holds[digest] += 1
                if digest not in self._objects:
                    self.missing.add(digest)

    def release(self, digests: Iterable[str]) -> None:
        """End one hold on each object, and delete those that have none left."""
        with self.lock:
            for digest in digests:
                self._holds[digest] -= 1
                if not self._holds[digest]:
                    del self._holds[digest]
                    self._delete(digest)
                    self.missing.discard(digest)

    def bytes_freed_by(self, holds: Counter[str]) -> int:
        """How much room it would make to release these holds."""
        with self.lock:
            freed = (self._objects.get(one) for one in holds if holds[one] == self._holds[one])
            return sum(one.size_bytes for one in freed if one and not one.in_spare)

    def has_size(self, size_bytes: int) -> bool:
        return self._sizes[size_bytes] > 0

    def path(self, digest: str) -> Path:
        found = self._objects.get(digest)
        return (self.spare if found and found.in_spare else self.main).objects / digest

    def is_intact(self, digest: str, size_bytes: int) -> bool:
        """Whether a held object is there and unchanged. A damaged one is removed."""
        if size_bytes <= SMALL_BYTES:
            return self.read_small(digest) is not None
        with self.lock:
            with suppress(OSError):
                status = self.path(digest).stat()
                if (status.st_size, status.st_mtime) == (size_bytes, object_mtime_s(digest)):
                    return digest in self._objects
            self._delete(digest)
        return False

    def read_small(self, digest: str) -> bytes | None:
        """The content of a small object, or None if it is missing or damaged.

        Its hash is checked every time. Small objects are not synced, so a power cut can corrupt
        them.
        """
        if (found := self._objects.get(digest)) is None:
            return None
        with suppress(FileNotFoundError), self.path(digest).open("rb") as file:
            content = file.read(SMALL_BYTES + 1)
            if hashlib.sha256(content).hexdigest() == digest:
                return content
        with self.lock:
            if self._objects.get(digest) is found:  # Another thread may just have stored a new one.
                self._delete(digest)
        return None

    def add(self, temporary: Path, digest: str, area: StoreArea) -> None:
        """Turn a finished file in `area`'s tmp/ into the object of a digest that is held."""
        # Every object is executable, because its hard links share one mode and some may be
        # programs.
        temporary.chmod(0o555)
        os.utime(temporary, (object_mtime_s(digest),) * 2)
        size_bytes = temporary.stat().st_size
        with self.lock:
            if self.is_intact(digest, size_bytes):  # Another snapshot was first.
                temporary.unlink()
                return
            temporary.rename(area.objects / digest)
            self._index(digest, _Object(size_bytes, in_spare=area is self.spare))

    def over_budget_bytes(self, size_bytes: int = 0) -> int:
        return self.used_bytes + self._reserved_bytes + size_bytes - self.budget_bytes

    def shortage_bytes(self, size_bytes: int) -> int:
        """How much must be freed before `size_bytes` more fit. 0 or less if they fit now."""
        return max(self.over_budget_bytes(size_bytes), size_bytes - self._free_bytes())

    def disk_has_room(self, size_bytes: int) -> bool:
        """Whether the disk can take a file that does not count towards the budget."""
        return size_bytes <= self._free_bytes()

    def reserve(self, size_bytes: int) -> bool:
        """Set room aside for a copy, if there is enough. Call `unreserve` when the copy ends."""
        with self.lock:
            if self.shortage_bytes(size_bytes) > 0:
                return False
            self._reserved_bytes += size_bytes
            return True

    def unreserve(self, size_bytes: int) -> None:
        with self.lock:
            self._reserved_bytes -= size_bytes

    def _free_bytes(self) -> int:
        disk = os.statvfs(self.main.path)
        return disk.f_bavail * disk.f_frsize - self._keep_free_bytes - self._reserved_bytes

    def _index(self, digest: str, found: _Object) -> None:
        self._objects[digest] = found
        self.missing.discard(digest)
        self._count(found, +1)

    def _delete(self, digest: str) -> None:
        if digest in self._objects:
            remove(self.path(digest))
            self._count(self._objects.pop(digest), -1)
            self.missing.add(digest)

    def _count(self, found: _Object, sign: int) -> None:
        self._sizes[found.size_bytes] += sign
        if not self._sizes[found.size_bytes]:
            del self._sizes[found.size_bytes]
        if found.in_spare:
            self.spare_used_bytes += sign * found.size_bytes
        else:
            self.used_bytes += sign * found.size_bytes
