"""The stored files, each under the SHA-256 of its content, and how much room is left for more.

An object exists for as long as it is held: by a release, or by a snapshot that is under way.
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

from shoal.scheduler.store.layout import Area, remove

# Up to this size, a file is read whole, and each working folder has a copy of its own.
SMALL_BYTES: Final = 1 << 20
MAX_RESERVE_BYTES: Final = 2 << 30
SPARE_BUDGET_BYTES: Final = 64 << 20

_DIGEST: Final = re.compile(r"[0-9a-f]{64}")


class _Object(Struct, frozen=True, gc=False):
    size_bytes: int
    in_spare: bool


def object_mtime_s(digest: str) -> int:
    """A time between 2001 and 2010. Any write replaces it, which shows the damage unread."""
    return 10**9 + int(digest[:7], 16)


class Objects:
    """`spare` takes small files when the store's own disk is full. Safe from any thread."""

    def __init__(self, main: Area, spare: Area, budget_bytes: int) -> None:
        self.main, self.spare = main, spare
        disk = os.statvfs(main.path)
        disk_bytes = disk.f_blocks * disk.f_frsize
        self.budget_is_explicit = budget_bytes > 0
        self.budget_bytes = budget_bytes or disk_bytes // 4
        self._reserve_bytes = min(disk_bytes // 20, MAX_RESERVE_BYTES)
        self.lock = threading.RLock()
        self.used_bytes = self.spare_used_bytes = 0
        self.missing: set[str] = set()  # Held, but not there.
        self._claimed_bytes = 0  # For copies that are under way.
        self._objects: dict[str, _Object] = {}
        self._sizes: Counter[int] = Counter()
        self._holds: Counter[str] = Counter()

    def adopt(self) -> None:
        """At start, once every release holds its objects: index them, and remove the others."""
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

    def let_go(self, digests: Iterable[str]) -> None:
        with self.lock:
            for digest in digests:
                self._holds[digest] -= 1
                if not self._holds[digest]:
                    del self._holds[digest]
                    self._delete(digest)
                    self.missing.discard(digest)

    def bytes_freed_by(self, holds: Counter[str]) -> int:
        """How much room it would make to let go of these."""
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
        """Small objects are not synced, so after a power cut only their hash can be trusted."""
        if (found := self._objects.get(digest)) is None:
            return None
        with suppress(FileNotFoundError), self.path(digest).open("rb") as file:
            content = file.read(SMALL_BYTES + 1)
            if hashlib.sha256(content).hexdigest() == digest:
                return content
        with self.lock:
            if self._objects.get(digest) is found:  # Or another thread has just stored it anew.
                self._delete(digest)
        return None

    def add(self, temporary: Path, digest: str, area: Area) -> None:
        """Make a finished file in `area`'s tmp/ the object for a digest that is held."""
        # Executable, because hard links share one mode, and some of them may be programs.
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
        return self.used_bytes + self._claimed_bytes + size_bytes - self.budget_bytes

    def shortage_bytes(self, size_bytes: int) -> int:
        """How much must go before this much more fits. 0 or less if it fits now."""
        return max(self.over_budget_bytes(size_bytes), size_bytes - self._free_bytes())

    def disk_has_room(self, size_bytes: int) -> bool:
        """For a file that the budget does not count."""
        return size_bytes <= self._free_bytes()

    def claim(self, size_bytes: int) -> bool:
        """Set room aside for a copy, if there is enough. Call `unclaim` when the copy ends."""
        with self.lock:
            if self.shortage_bytes(size_bytes) > 0:
                return False
            self._claimed_bytes += size_bytes
            return True

    def unclaim(self, size_bytes: int) -> None:
        with self.lock:
            self._claimed_bytes -= size_bytes

    def _free_bytes(self) -> int:
        disk = os.statvfs(self.main.path)
        return disk.f_bavail * disk.f_frsize - self._reserve_bytes - self._claimed_bytes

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
