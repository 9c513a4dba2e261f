"""Carries what models write outside their own folders to the real file system.

A worker redirects Python's own writes to the folders above a model. It cannot do that for native
code or child programs, and a link in the model's folder leads to a copy. Those writes land in the
working folder, where `outside` finds them.

While a release runs, they are copied out, so that the model's own view of them never changes. A
copy is removed again if the model removes the file. When the release stops, whatever is left is
moved. What the real folder will not take is kept in the store's `kept/`.
"""

import logging
import os
import secrets
import stat
import threading
import time
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final

from shoal.scheduler.store.layout import remove
from shoal.scheduler.store.moving import copy_into_place, move
from shoal.scheduler.store.outside import RECORD, Outside, Write, is_as_copied

logger = logging.getLogger(__name__)

QUIET_NS = 10**9  # A file that changed more recently may be temporary, and is not copied yet.
# Somebody may be deleting the whole store, which must not be taken for the model's own doing.
REMOVAL_DELAY_S = 30.0
MAX_EARLY_BYTES: Final = 64 << 20  # A larger file is moved only when its release stops.
MAX_OUTPUTS: Final = 10_000  # New entries that are copied while a release runs.
_LOCK_LIMIT_S: Final = 1.0


class WriteBack:
    """Safe from any thread."""

    def __init__(self, kept: Path) -> None:
        self._kept = kept
        self._lock = threading.Lock()  # Held while files are moved.
        self._outputs_lock = threading.Lock()
        self._outputs: dict[str, dict[str, int]] = defaultdict(dict)  # By model: path and inode.

    def outputs_of(self, model: str) -> list[str]:
        """The real files that a model has written through its links, and nobody has replaced.

        They are not part of its next release. Otherwise a model that writes a log there would be
        reloaded by every poll.
        """
        with self._outputs_lock:
            outputs = dict(self._outputs.get(model, {}))
        return [path for path, inode in outputs.items() if _inode_of(path) == inode]

    def while_running(self, root: Path, outside: Outside, at_once: bool) -> bool:
        """With `at_once`, even fresh files are copied. False if it is busy with a large move."""
        if not self._lock.acquire(timeout=_LOCK_LIMIT_S):
            return False
        try:
            _follow_removals(root, outside, REMOVAL_DELAY_S)
            folder_count = 0
            while folder_count != len(outside.folders):  # A new folder has entries of its own.
                folder_count = len(outside.folders)
                for write in outside.writes(root):
                    with suppress(OSError):  # It is tried again, at the latest when it stops.
                        self._copy(f"{root}{write.path}", write, outside, at_once)
        finally:
            self._lock.release()
        return True

    def after_stopping(self, root: Path, outside: Outside | None) -> None:
        """Call before a working folder is removed. Any further call does nothing."""
        with self._lock:
            if outside is None or not os.path.exists(root / RECORD):
                return
            _follow_removals(root, outside, delay_s=0)
            for write in outside.writes(root):
                self._move(f"{root}{write.path}", write, outside)
            outside.folders, outside.files, outside.new = {}, {}, {}
            remove(root / RECORD)
        if names := list(islice(outside.own_writes(root), 4)):
            logger.warning(
                "model %r wrote %s in its own folder, which is discarded with its release; "
                "to keep a file, write it outside that folder, or through a link",
                outside.model,
                ", ".join(map(repr, names[:3])) + (" and more" if len(names) > 3 else ""),
            )

    def _copy(self, path: str, write: Write, outside: Outside, at_once: bool) -> None:
        status, is_new = os.lstat(path), not os.path.lexists(write.real)
        now_ns = time.time_ns()
        is_fresh = not at_once and 0 <= now_ns - status.st_ctime_ns < QUIET_NS
        if is_fresh or (is_new and len(outside.new) >= MAX_OUTPUTS):
            return
        if stat.S_ISDIR(status.st_mode):
            if write.path in outside.files:  # It was a file.
                return
            os.makedirs(write.real, stat.S_IMODE(status.st_mode), exist_ok=True)
        elif status.st_size <= MAX_EARLY_BYTES and (is_new or write.replaces):
            copy_into_place(path, write.real)
        else:
            return
        outside.note_copied(write, status, now_ns, is_new)
        if is_new or not stat.S_ISDIR(status.st_mode):
            self._note(write.real, write, outside)

    def _move(self, path: str, write: Write, outside: Outside) -> None:
        def conflict(wanted: str, given: str) -> None:
            self._note(given, write, outside)
            text = "model %r wrote %r, and so did something else; the model's is now %r"
            logger.warning(text, outside.model, wanted, given)

        before = _inode_of(write.real)
        try:
            move(path, write.real, write.replaces, conflict)
        except OSError as error:
            self._keep(path, write, outside, error.strerror or "the copy failed")
        if _inode_of(write.real) != before:
            self._note(write.real, write, outside)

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

    def _note(self, real: str, write: Write, outside: Outside) -> None:
        if not write.is_linked or (inode := _inode_of(real)) is None:
            return
        folder, name = os.path.split(real)
        path = os.path.join(os.path.realpath(folder), name)
        with self._outputs_lock:
            outputs = self._outputs[outside.model]
            outputs[path] = inode
            if len(outputs) > MAX_OUTPUTS:
                del outputs[next(iter(outputs))]


def _follow_removals(root: Path, outside: Outside, delay_s: float) -> None:
    """Remove the copies of what the model created and has removed again, unless they changed."""
    now_s = time.monotonic()
    for path, gone_s in reversed(list(outside.new.items())):  # A folder's entries come first.
        if os.path.lexists(f"{root}{path}"):
            outside.new[path] = None
            continue
        outside.new[path] = gone_s = gone_s or now_s
        if now_s - gone_s < delay_s or not os.path.exists(root / RECORD):
            continue
        with suppress(OSError):
            if path in outside.folders:
                os.rmdir(outside.folders[path].original)
            elif is_as_copied(outside.files[path]):
                os.unlink(outside.files[path].original)
        outside.forget(path)


def _inode_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None
