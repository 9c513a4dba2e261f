"""Copies the repository's files into the store's objects, reading and copying as little as it can.

A small file is always read whole. For a large file, the cheapest way that works is used:

1. If its stamp is known from an earlier snapshot, and that object is intact, it is not opened.
2. If an object of the same size exists, it is hashed, in case that is the same content.
3. If the file system can, it is cloned, which takes no room.
4. If there is room, it is copied, and hashed on the way.
5. Otherwise it is only hashed, and is *pinned*: it stays in the repository.
"""

import hashlib
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import BinaryIO, Final

from shoal.linux.syscalls import clone_file
from shoal.scheduler.store.disk.layout import NO_ROOM, StoreArea
from shoal.scheduler.store.disk.objects import SMALL_BYTES, SPARE_BUDGET_BYTES, ObjectStore
from shoal.scheduler.store.files.listing import FileTree, Stamp
from shoal.scheduler.store.files.manifest import StoredFile
from shoal.scheduler.store.inventory import Inventory
from shoal.scheduler.store.progress import Progress

# Even when the budget is used up, this much of a model's small files is stored. Code and
# configuration are what people edit, and an edit to a pinned file would stop the model.
OVERDRAFT_BYTES: Final = 64 << 20
# If a model does not fit as a whole, its files above this size are not copied. They would use up
# the budget, and the model would still have pinned files.
MAX_PARTIAL_BYTES: Final = 64 << 20

_CHUNK_BYTES: Final = 1 << 20
# A copy is synced after every so many bytes. One sync at the end of a huge file would report no
# progress for so long that it would look like a hang.
_SYNC_BYTES: Final = 512 << 20


class FileChangedError(Exception):
    """A file changed during the snapshot, which must therefore start again."""

    def __init__(self, path: str) -> None:
        self.path = path


class FileImporter:
    """Stores the files of one snapshot, and holds their objects until `close`."""

    def __init__(self, inventory: Inventory, objects: ObjectStore, progress: Progress) -> None:
        self._inventory = inventory
        self._objects = objects
        self._progress = progress
        self._held: set[str] = set()
        # The digests of large files, kept in case the snapshot has to start again.
        self._digests: dict[Stamp, str] = {}
        self._overdraft_bytes = OVERDRAFT_BYTES
        # The buffer is a mapping so that its memory returns to the system. The C allocator would
        # keep a freed buffer for each thread.
        self._buffer = memoryview(mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE))

    def close(self) -> None:
        self._objects.release(self._held)

    def bytes_to_read(self, tree: FileTree) -> int:
        """How much `store` will have to read.

        This also holds the objects that are known to be needed, so that they cannot be evicted.
        """
        stamps = set(tree.files.values())
        return sum(
            one.size_bytes
            for one in stamps
            if one.size_bytes <= SMALL_BYTES or not self._is_stored(one)
        )

    def store(self, tree: FileTree, essential: bool = True) -> dict[str, StoredFile]:
        """Store the files of a tree, and describe each. One that there is no room for is pinned.

        Earlier releases are evicted to make room only for `essential` files. Raises
        `FileChangedError` and `OSError`.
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
            if not self._is_stored(stamp) and (fits or stamp.size_bytes <= MAX_PARTIAL_BYTES):
                self._copy(to_copy[stamp], stamp)
            if self._known_digest(stamp) is None:
                self._hash(to_copy[stamp], stamp)
        for path, stamp in large.items():
            pinned = not self._is_stored(stamp)
            files[path] = _stored_file(
                self._digests[stamp], stamp, path in tree.executables, pinned
            )
        return files

    def _store_small(self, path: str, stamp: Stamp, evict_bytes: int | None) -> tuple[str, bool]:
        """Return a small file's digest, and whether the file is stored.

        `evict_bytes` is how much room to make if the budget is used up. With None, the file is not
        essential, and is stored only if it fits as things are.
        """
        with _open_unchanged(path, stamp) as file:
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

    def _write_small(self, content: bytes, digest: str, area: StoreArea) -> bool:
        """Returns False if the disk is full."""
        with _unless_full(area) as temporary:
            if area is self._objects.spare:
                area.create()
            temporary.write_bytes(content)
            self._objects.add(temporary, digest, area)
            return True
        return False

    def _store_without_copying(self, path: str, stamp: Stamp) -> bool:
        """Find an object with the same content, or clone the file. False if neither works."""
        # Hashing first pays off only if an object has the same size. Any other file is hashed while
        # it is copied.
        if self._known_digest(stamp) is None and self._objects.has_size(stamp.size_bytes):
            self._hash(path, stamp)
        return self._is_stored(stamp) or self._clone(path, stamp)

    def _clone(self, path: str, stamp: Stamp) -> bool:
        objects = self._objects
        with _unless_full(objects.main) as temporary:
            with _open_unchanged(path, stamp) as file, temporary.open("wb") as clone:
                if not clone_file(file.fileno(), clone.fileno()):
                    return False
                # A clone takes no room until the original changes, so it is refused only if it
                # exceeds an explicit --release-budget.
                if objects.budget_is_explicit and not self._inventory.make_room(
                    stamp.size_bytes, on_disk=False
                ):
                    return False
                os.fsync(clone.fileno())
            if self._known_digest(stamp) is None:
                self._hash(path, stamp)
            objects.add(temporary, self._digests[stamp], objects.main)
            return True
        return False

    def _copy(self, path: str, stamp: Stamp) -> None:
        """Copy a large file into an object. Does nothing if there is no room."""
        objects = self._objects
        if not objects.reserve(stamp.size_bytes):
            return
        if self._known_digest(stamp) is not None:  # The file is being read for a second time.
            self._progress.expect(stamp.size_bytes)
        try:
            with _unless_full(objects.main) as temporary:
                with temporary.open("wb") as copy:
                    self._hash(path, stamp, copy)
                    copy.flush()
                    os.fsync(copy.fileno())
                objects.add(temporary, self._digests[stamp], objects.main)
        finally:
            objects.unreserve(stamp.size_bytes)

    def _hash(self, path: str, stamp: Stamp, copy: BinaryIO | None = None) -> None:
        """Record a large file's digest, and write its content to `copy` on the way."""
        digest, unsynced_bytes = hashlib.sha256(), 0
        with _open_unchanged(path, stamp) as file:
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
        """Read a file in chunks. They share one buffer, so each is overwritten by the next."""
        left_bytes = stamp.size_bytes
        while left_bytes and (size_bytes := file.readinto(self._buffer[:left_bytes])):
            left_bytes -= size_bytes
            self._progress.advance(size_bytes)
            yield self._buffer[:size_bytes]
            if left_bytes:  # Notice a change early, instead of finishing a long copy for nothing.
                _require_stamp(file, path, stamp)

    def _known_digest(self, stamp: Stamp) -> str | None:
        if stamp not in self._digests and (digest := self._inventory.digest_of(stamp)):
            self._digests[stamp] = digest
            self._hold(digest)
        return self._digests.get(stamp)

    def _is_stored(self, stamp: Stamp) -> bool:
        digest = self._known_digest(stamp)
        return digest is not None and self._objects.is_intact(digest, stamp.size_bytes)

    def _hold(self, digest: str) -> None:
        if digest not in self._held:
            self._held.add(digest)
            self._objects.hold([digest])


def _stored_file(digest: str, stamp: Stamp, executable: bool, pinned: bool) -> StoredFile:
    kept = stamp if pinned or stamp.size_bytes > SMALL_BYTES else None
    return StoredFile(digest, stamp.size_bytes, stamp.mtime_ns, executable, kept, pinned)


@contextmanager
def _open_unchanged(path: str, stamp: Stamp) -> Iterator[FileIO]:
    """Open a file that must have this stamp both before and after it is read."""
    try:
        # The file may have been replaced by a named pipe, and opening one would block.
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
def _unless_full(area: StoreArea) -> Iterator[Path]:
    """Yield a temporary path. A full disk ends the block quietly, and leaves nothing behind."""
    temporary = area.temporary_path()
    try:
        yield temporary
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
    finally:
        temporary.unlink(missing_ok=True)
