"""Reads the repository's files into objects, reading and copying as little as it can."""

import hashlib
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import BinaryIO, Final

from shoal.linux.syscalls import clone_file
from shoal.scheduler.store.inventory import Inventory
from shoal.scheduler.store.layout import NO_ROOM, Area
from shoal.scheduler.store.listing import Stamp, Tree
from shoal.scheduler.store.manifest import StoredFile
from shoal.scheduler.store.objects import SMALL_BYTES, SPARE_BUDGET_BYTES
from shoal.scheduler.store.progress import Progress

# Of a model that does not fit: this much of its small files is stored whatever the budget says,
# because code and configuration are what gets edited, and an edit to a pinned file stops the model.
OVERDRAFT_BYTES: Final = 64 << 20
# Nor are its files above this size copied. They would use up the budget, and it would still be
# pinned.
MAX_PARTIAL_BYTES: Final = 64 << 20

_CHUNK_BYTES: Final = 1 << 20
_SYNC_BYTES: Final = 512 << 20  # One sync at the end of a huge file would look like a hang.


class FileChangedError(Exception):
    def __init__(self, path: str) -> None:
        self.path = path


class Intake:
    """Serves one snapshot, and holds the objects that it has met until `close`."""

    def __init__(self, inventory: Inventory, progress: Progress) -> None:
        self._inventory = inventory
        self._objects = inventory.objects
        self._progress = progress
        self._held: set[str] = set()
        self._digests: dict[Stamp, str] = {}  # Of large files. A second attempt needs them again.
        self._overdraft_bytes = OVERDRAFT_BYTES
        # Mapped, because the C allocator would keep what each thread has freed.
        self._buffer = memoryview(mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE))

    def close(self) -> None:
        self._objects.let_go(self._held)

    def bytes_to_read(self, tree: Tree) -> int:
        """Also holds the objects that are known to be needed, so that no eviction takes them."""
        stamps = set(tree.files.values())
        return sum(
            one.size_bytes for one in stamps if one.size_bytes <= SMALL_BYTES or not self._has(one)
        )

    def store(self, tree: Tree, essential: bool = True) -> dict[str, StoredFile]:
        """Raises `FileChangedError` and `OSError`. A file that has no room comes back pinned.

        Only `essential` files may take the room of earlier releases.
        """
        files, to_copy = {}, {}
        small = {path: one for path, one in tree.files.items() if one.size_bytes <= SMALL_BYTES}
        left_bytes = sum(stamp.size_bytes for stamp in small.values())
        for path, stamp in small.items():
            digest, stored = self._store_small(path, stamp, left_bytes if essential else None)
            files[path] = _stored_file(digest, stamp, path in tree.executables, not stored)
            left_bytes -= stamp.size_bytes

        large = {path: stamp for path, stamp in tree.files.items() if path not in small}
        for path, stamp in large.items():
            if not self._store_without_copying(path, stamp):
                to_copy[stamp] = path
        needed_bytes = sum(stamp.size_bytes for stamp in to_copy)
        fits = bool(to_copy) and essential and self._inventory.make_room(needed_bytes)
        for stamp in sorted(to_copy, key=lambda stamp: stamp.size_bytes):
            if not self._has(stamp) and (fits or stamp.size_bytes <= MAX_PARTIAL_BYTES):
                self._copy(to_copy[stamp], stamp)
            if self._digest(stamp) is None:
                self._hash(to_copy[stamp], stamp)
        for path, stamp in large.items():
            pinned = not self._has(stamp)
            files[path] = _stored_file(
                self._digests[stamp], stamp, path in tree.executables, pinned
            )
        return files

    def _store_small(self, path: str, stamp: Stamp, evict_bytes: int | None) -> tuple[str, bool]:
        with _unchanged(path, stamp) as file:
            content = b"".join(bytes(chunk) for chunk in self._chunks(file, path, stamp))
        digest, objects = hashlib.sha256(content).hexdigest(), self._objects
        self._hold(digest)
        if objects.is_intact(digest, len(content)):
            return digest, True
        if objects.shortage_bytes(len(content)) > 0:
            if evict_bytes is None:
                return digest, False
            if len(content) <= self._overdraft_bytes:
                self._overdraft_bytes -= len(content)
            elif not self._inventory.make_room(evict_bytes):
                return digest, False
        if self._write_small(content, digest, objects.main):
            return digest, True
        has_spare = objects.spare_used_bytes + len(content) <= SPARE_BUDGET_BYTES
        use_spare = has_spare and evict_bytes is not None
        return digest, use_spare and self._write_small(content, digest, objects.spare)

    def _write_small(self, content: bytes, digest: str, area: Area) -> bool:
        with _unless_full(area) as temporary:
            if area is self._objects.spare:
                area.create()
            temporary.write_bytes(content)
            self._objects.add(temporary, digest, area)
            return True
        return False

    def _store_without_copying(self, path: str, stamp: Stamp) -> bool:
        # Only a file of the same size can be the same file. Others are hashed as they are copied.
        if self._digest(stamp) is None and self._objects.has_size(stamp.size_bytes):
            self._hash(path, stamp)
        return self._has(stamp) or self._clone(path, stamp)

    def _clone(self, path: str, stamp: Stamp) -> bool:
        objects = self._objects
        with _unless_full(objects.main) as temporary:
            with _unchanged(path, stamp) as file, temporary.open("wb") as clone:
                if not clone_file(file.fileno(), clone.fileno()):
                    return False
                # A clone takes no room until the original changes, so only a stated budget bars it.
                if objects.budget_is_explicit and not self._inventory.make_room(
                    stamp.size_bytes, on_disk=False
                ):
                    return False
                os.fsync(clone.fileno())
            if self._digest(stamp) is None:
                self._hash(path, stamp)
            objects.add(temporary, self._digests[stamp], objects.main)
            return True
        return False

    def _copy(self, path: str, stamp: Stamp) -> None:
        """Leaves no object if there is no room."""
        objects = self._objects
        if not objects.claim(stamp.size_bytes):
            return
        if self._digest(stamp) is not None:  # It has been read once already.
            progress = self._progress
            progress.total_bytes = max(progress.total_bytes, progress.done_bytes + stamp.size_bytes)
        try:
            with _unless_full(objects.main) as temporary:
                with temporary.open("wb") as copy:
                    self._hash(path, stamp, copy)
                    copy.flush()
                    os.fsync(copy.fileno())
                objects.add(temporary, self._digests[stamp], objects.main)
        finally:
            objects.unclaim(stamp.size_bytes)

    def _hash(self, path: str, stamp: Stamp, copy: BinaryIO | None = None) -> None:
        digest, unsynced_bytes = hashlib.sha256(), 0
        with _unchanged(path, stamp) as file:
            for chunk in self._chunks(file, path, stamp):
                digest.update(chunk)
                if copy is not None:
                    unsynced_bytes += copy.write(chunk)
                    if unsynced_bytes >= _SYNC_BYTES:
                        os.fdatasync(copy.fileno())
                        unsynced_bytes = 0
        self._digests[stamp] = digest.hexdigest()
        self._hold(digest.hexdigest())

    def _chunks(self, file: FileIO, path: str, stamp: Stamp) -> Iterator[memoryview]:
        """Each is overwritten by the next."""
        left_bytes = stamp.size_bytes
        while left_bytes and (size_bytes := file.readinto(self._buffer[:left_bytes])):
            left_bytes -= size_bytes
            self._progress.advance(size_bytes)
            yield self._buffer[:size_bytes]
            if left_bytes:  # So that a long copy is not finished for nothing.
                _require_stamp(file, path, stamp)

    def _digest(self, stamp: Stamp) -> str | None:
        if stamp not in self._digests and (digest := self._inventory.digest_of(stamp)):
            self._digests[stamp] = digest
            self._hold(digest)
        return self._digests.get(stamp)

    def _has(self, stamp: Stamp) -> bool:
        digest = self._digest(stamp)
        return digest is not None and self._objects.is_intact(digest, stamp.size_bytes)

    def _hold(self, digest: str) -> None:
        if digest not in self._held:
            self._held.add(digest)
            self._objects.hold([digest])


def _stored_file(digest: str, stamp: Stamp, executable: bool, pinned: bool) -> StoredFile:
    kept = stamp if pinned or stamp.size_bytes > SMALL_BYTES else None
    return StoredFile(digest, stamp.size_bytes, stamp.mtime_ns, executable, kept, pinned)


@contextmanager
def _unchanged(path: str, stamp: Stamp) -> Iterator[FileIO]:
    """Open a file that must have this stamp both before and after it is read."""
    try:
        # It may have become a named pipe, which would block.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        raise FileChangedError(path) from None
    try:
        with FileIO(descriptor, closefd=False) as file:
            _require_stamp(file, path, stamp)
            yield file
            _require_stamp(file, path, stamp)
    finally:
        os.close(descriptor)


def _require_stamp(file: FileIO, path: str, stamp: Stamp) -> None:
    if Stamp.of(os.fstat(file.fileno())) != stamp:
        raise FileChangedError(path)


@contextmanager
def _unless_full(area: Area) -> Iterator[Path]:
    """Yield a temporary path. A full disk ends the block quietly, and leaves nothing behind."""
    temporary = area.temporary_path()
    try:
        yield temporary
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
    finally:
        temporary.unlink(missing_ok=True)
