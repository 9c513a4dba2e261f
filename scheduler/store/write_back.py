"""Carries what models write outside their own folders to the real file system.

A worker redirects Python's own writes to the folders above a model. It cannot do that for native
code or child programs, and a link in the model's folder leads to a copy. Those writes land in the
working folder, where `outside` finds them.

While a release runs, they are copied out, so that the model's own view of them never changes. A
copy is removed again if the model removes the file. When the release stops, whatever is left is
moved. What the real folder will not take is kept in the store's `kept/`.
"""

import errno
import logging
import os
import secrets
import stat
import threading
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Final

from shoal.scheduler.store.layout import remove
from shoal.scheduler.store.moving import copy_into_place, move, name_beside
from shoal.scheduler.store.outputs import Outputs
from shoal.scheduler.store.outside import (
    MAX_EARLY_BYTES,
    RECORD,
    File,
    Folder,
    Outside,
    Write,
    digest_of,
    is_as_copied,
    version_of,
)
from shoal.scheduler.store.settling import is_open_for_writing

logger = logging.getLogger(__name__)

QUIET_NS = 10**9  # A file that changed more recently may be temporary, and is not copied yet.
# Somebody may be deleting the whole store, which must not be taken for the model's own doing.
REMOVAL_DELAY_S = 30.0
MAX_NEW_ENTRIES: Final = 10_000  # That are copied while a release runs.
_LOCK_LIMIT_S: Final = 1.0


class WriteBack:
    """Safe from any thread."""

    def __init__(self, kept: Path, outputs: Outputs) -> None:
        self._kept = kept
        self._outputs = outputs
        self._lock = threading.Lock()  # Held while files are moved.

    def while_running(self, root: Path, outside: Outside, at_once: bool) -> bool:
        """With `at_once`, even fresh files are copied. False if it is busy with a large move."""
        if not self._lock.acquire(timeout=_LOCK_LIMIT_S):
            return False
        try:
            self._follow_removals(root, outside, REMOVAL_DELAY_S)
            folder_count = 0
            while folder_count != len(outside.folders):  # A new folder has entries of its own.
                folder_count = len(outside.folders)
                for write in outside.writes(root, at_once):
                    with suppress(OSError):  # It is tried again, at the latest when it stops.
                        self._copy(root, write, outside, at_once)
            if not outside.is_saved and os.path.exists(root / RECORD):
                with suppress(OSError):
                    outside.save(root)
        finally:
            self._lock.release()
        return True

    def after_stopping(self, root: Path, outside: Outside | None) -> None:
        """Call before a working folder is removed. Any further call does nothing."""
        if outside is None:
            return
        with self._lock:
            self._outputs.remove_links(root, outside.outputs)
            if not os.path.exists(root / RECORD):
                return
            self._follow_removals(root, outside, delay_s=0)
            for write in outside.writes(root, stopped=True):
                self._move(root, write, outside)
            outside.folders, outside.files, outside.new = {}, {}, {}
            remove(root / RECORD)
        if names := list(islice(outside.own_writes(root), 4)):
            logger.warning(
                "model %r wrote %s in its own folder, which is discarded with its release; "
                "to keep a file, write it outside that folder, or through a link",
                outside.model,
                ", ".join(map(repr, names[:3])) + (" and more" if len(names) > 3 else ""),
            )

    def _copy(self, root: Path, write: Write, outside: Outside, at_once: bool) -> None:
        place, now_ns = f"{root}{write.path}", time.time_ns()
        status, is_new = os.lstat(place), not os.path.lexists(write.real)
        is_fresh = not at_once and 0 <= now_ns - status.st_ctime_ns < QUIET_NS
        if is_fresh or (is_new and len(outside.new) >= MAX_NEW_ENTRIES):
            return
        if stat.S_ISDIR(status.st_mode):
            if write.path in outside.files:  # It was a file.
                return
            os.makedirs(write.real, stat.S_IMODE(status.st_mode), exist_ok=True)
            outside.add(write.path, Folder(write.real, set()))
        elif status.st_size > MAX_EARLY_BYTES or not self._copy_file(root, write, outside):
            return
        if is_new:
            outside.new[write.path] = None

    def _copy_file(self, root: Path, write: Write, outside: Outside) -> bool:
        place, now_ns = f"{root}{write.path}", time.time_ns()
        status = os.lstat(place)
        file = File(write.real, version_of(status))

        def is_free() -> bool:
            return not os.path.lexists(write.real) or _may_replace(write, outside)

        def confirm(copy: str) -> bool:
            file.real, file.digest = version_of(os.lstat(copy)), digest_of(copy)
            file.note_read(place, status, now_ns)
            outside.journal(root, write.path, file)
            return is_free()

        self._take_over(root, write, outside)
        if not is_free():
            return False
        with self._writing(write, outside):
            if not copy_into_place(place, write.real, confirm):
                return False
            outside.add(write.path, file)
            self._note(write.real, root, write, outside)
        return True

    def _move(self, root: Path, write: Write, outside: Outside) -> None:
        def moved(wanted: str, given: str) -> None:
            self._note(given, root, write, outside)
            if given != wanted:
                text = "model %r wrote %r, and so did something else; the model's is now %r"
                logger.warning(text, outside.model, wanted, given)

        place = f"{root}{write.path}"
        try:
            self._take_over(root, write, outside)
            replace = _may_replace(write, outside)
            with self._writing(write, outside):
                move(place, write.real, replace, moved)
        except OSError as error:
            self._keep(place, write, outside, error.strerror or "the copy failed")

    def _take_over(self, root: Path, write: Write, outside: Outside) -> None:
        """At a reload, two releases may save the same file. The later save gets its name.

        Otherwise the running release would be in conflict for good, and the next would start from
        what the stopped one left.
        """
        file, writer = outside.files.get(write.path), self._outputs.writer_of(write.real)
        if writer is None or writer == root or os.path.exists(writer / RECORD):
            return
        status, own = os.lstat(write.real), os.lstat(f"{root}{write.path}")
        is_later = own.st_mtime_ns > status.st_mtime_ns and not stat.S_ISDIR(own.st_mode)
        if not is_later or (file and is_as_copied(file)) or is_open_for_writing(write.real):
            return
        if digest_of(write.real) != digest_of(f"{root}{write.path}"):
            with self._writing(Write(write.path, other := name_beside(write.real)), outside):
                copy_into_place(write.real, other)
                self._note(other, root, write, outside)
            text = "model %r wrote %r, and so did a release that has stopped; that one's is now %r"
            logger.warning(text, outside.model, write.real, other)
        outside.add(write.path, File(write.real, version_of(status)))

    def _keep(self, path: str, write: Write, outside: Outside, cause: str) -> None:
        place = f"{self._kept}/{outside.model[:50]}-{secrets.token_hex(4)}{write.path}"
        text = "model %r wrote %r, which cannot be put there (%s); %s"
        try:
            os.makedirs(os.path.dirname(place), 0o700)
            move(path, place, False, lambda wanted, given: None)
        except OSError as error:
            fate = f"it is lost, since the release store cannot keep it either ({error.strerror})"
            logger.error(text, outside.model, write.real, cause, fate)
        else:
            logger.warning(text, outside.model, write.real, cause, f"it is kept as {place!r}")

    def _writing(self, write: Write, outside: Outside) -> AbstractContextManager[None]:
        target = outside.target_of(write.path)
        return self._outputs.writing(outside.model, target, write.real) if target else nullcontext()

    def _note(self, real: str, root: Path, write: Write, outside: Outside) -> None:
        if outside.target_of(write.path):
            self._outputs.note(real, root)

    def _follow_removals(self, root: Path, outside: Outside, delay_s: float) -> None:
        """Remove the copies of what the model created and has removed, unless they changed."""
        now_s = time.monotonic()
        for path, gone_s in reversed(list(outside.new.items())):  # A folder's entries come first.
            if os.path.lexists(f"{root}{path}"):
                outside.new[path] = None
                continue
            outside.new[path] = gone_s = min(gone_s or now_s, now_s)  # It may be from a past boot.
            if now_s - gone_s < delay_s or not os.path.exists(root / RECORD):
                continue
            with suppress(OSError):
                if path in outside.folders:
                    os.rmdir(outside.folders[path].original)
                elif is_as_copied(file := outside.files[path]):
                    os.unlink(file.original)
                    self._outputs.forget(file.original)
            outside.forget(path)


def _may_replace(write: Write, outside: Outside) -> bool:
    """Raises `PermissionError` for a file that the model could not have written itself."""
    file = outside.files.get(write.path)
    if file is None or not is_as_copied(file):
        return False
    is_protected = not (os.path.islink(write.real) or _is_writable(write.real))
    if is_protected and write.path not in outside.new:  # A rename would ignore its mode.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return True


def _is_writable(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)
