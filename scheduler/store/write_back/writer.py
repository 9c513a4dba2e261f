"""Decides when, and under what name, each of a model's writes reaches the real file system."""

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

from shoal.scheduler.store.disk.layout import remove
from shoal.scheduler.store.files.settling import is_open_for_writing
from shoal.scheduler.store.write_back.moving import copy_into_place, move, name_beside
from shoal.scheduler.store.write_back.outputs import OutputRegistry
from shoal.scheduler.store.write_back.tracker import (
    MAX_BYTES_WHILE_RUNNING,
    TRACKER_FILE,
    PendingWrite,
    TrackedFile,
    TrackedFolder,
    WriteTracker,
    content_id,
    real_file_is_unchanged,
    size_and_time,
)

logger = logging.getLogger(__name__)

QUIET_NS = 10**9  # A file that changed more recently may be temporary, and is not copied yet.
# A removal is repeated in the real folder only after this delay. The file may be missing because
# somebody is deleting the whole store, and by then the tracker's file would be gone too.
REMOVAL_DELAY_S = 30.0
MAX_NEW_ENTRIES: Final = 10_000  # How many new entries are copied while a release runs.
_LOCK_LIMIT_S: Final = 1.0


class WriteBack:
    """Performs the write-back of all working folders, one at a time. Safe from any thread.

    In each method, `root` is the working folder and `tracker` is its record.
    """

    def __init__(self, kept: Path, outputs: OutputRegistry) -> None:
        self._kept = kept
        self._outputs = outputs
        self._lock = threading.Lock()  # Guards every tracker, and is held while files are copied.

    def while_running(self, root: Path, tracker: WriteTracker, at_once: bool) -> bool:
        """Copy out the writes of a running release, and repeat its removals.

        Files that changed a moment ago are copied only with `at_once`. Returns False, having done
        nothing, if another thread is busy with a large copy.
        """
        if not self._lock.acquire(timeout=_LOCK_LIMIT_S):
            return False
        try:
            self._follow_removals(root, tracker, REMOVAL_DELAY_S)
            folder_count = 0
            # Search again after a new folder is found, since it has entries of its own.
            while folder_count != len(tracker.folders):
                folder_count = len(tracker.folders)
                for write in tracker.find_writes(root, at_once):
                    # A failed copy is tried again, at the latest when the release stops.
                    with suppress(OSError):
                        self._copy(root, write, tracker, at_once)
            if not tracker.is_saved and os.path.exists(root / TRACKER_FILE):
                with suppress(OSError):
                    tracker.save(root)
        finally:
            self._lock.release()
        return True

    def after_stopping(self, root: Path, tracker: WriteTracker | None) -> None:
        """Move out all remaining writes, before a working folder is removed.

        This also warns of files that the model wrote in its own folder, which are about to be lost.
        Calling it again moves nothing.
        """
        if tracker is None:
            return
        with self._lock:
            self._outputs.remove_links(root, tracker.outputs)
            if not os.path.exists(root / TRACKER_FILE):
                return
            self._follow_removals(root, tracker, delay_s=0)
            for write in tracker.find_writes(root, stopped=True):
                self._move(root, write, tracker)
            tracker.forget_all()
            remove(root / TRACKER_FILE)
        if names := list(islice(tracker.own_writes(root), 4)):
            logger.warning(
                "model %r wrote %s in its own folder, which is discarded with its release; "
                "to keep a file, write it outside that folder, or through a link",
                tracker.model,
                ", ".join(map(repr, names[:3])) + (" and more" if len(names) > 3 else ""),
            )

    def _copy(self, root: Path, write: PendingWrite, tracker: WriteTracker, at_once: bool) -> None:
        """While the release runs, copy out one file or create one folder, unless it must wait."""
        place, now_ns = f"{root}{write.path}", time.time_ns()
        status, is_new = os.lstat(place), not os.path.lexists(write.real)
        is_fresh = not at_once and 0 <= now_ns - status.st_ctime_ns < QUIET_NS
        if is_fresh or (is_new and len(tracker.new) >= MAX_NEW_ENTRIES):
            return
        if stat.S_ISDIR(status.st_mode):
            # The folder has replaced a file, which is left until the release stops.
            if write.path in tracker.files:
                return
            os.makedirs(write.real, stat.S_IMODE(status.st_mode), exist_ok=True)
            tracker.add(write.path, TrackedFolder(write.real, set()))
        elif status.st_size > MAX_BYTES_WHILE_RUNNING or not self._copy_file(root, write, tracker):
            return
        if is_new:
            tracker.new[write.path] = None

    def _copy_file(self, root: Path, write: PendingWrite, tracker: WriteTracker) -> bool:
        """Copy out one file. Returns False if that would overwrite someone else's change.

        That is checked before the copy and again just before its rename, because copying takes
        time.
        """
        place, now_ns = f"{root}{write.path}", time.time_ns()
        status = os.lstat(place)
        file = TrackedFile(write.real, size_and_time(status))

        def may_write_real() -> bool:
            return not os.path.lexists(write.real) or _may_replace(write, tracker)

        def confirm(copy: str) -> bool:
            file.real, file.digest = size_and_time(os.lstat(copy)), content_id(copy)
            file.note_read(place, status, now_ns)
            tracker.journal(root, write.path, file)
            return may_write_real()

        self._supersede_stopped_release(root, write, tracker)
        if not may_write_real():
            return False
        with self._hiding_from_scans(write, tracker):
            if not copy_into_place(place, write.real, confirm):
                return False
            tracker.add(write.path, file)
            self._note_output(write.real, root, write, tracker)
        return True

    def _move(self, root: Path, write: PendingWrite, tracker: WriteTracker) -> None:
        """Once the release has stopped, move an entry to its name, beside it, or to kept/."""

        def moved(wanted: str, given: str) -> None:
            self._note_output(given, root, write, tracker)
            if given != wanted:
                text = "model %r wrote %r, and so did something else; the model's is now %r"
                logger.warning(text, tracker.model, wanted, given)

        place = f"{root}{write.path}"
        try:
            self._supersede_stopped_release(root, write, tracker)
            replace = _may_replace(write, tracker)
            with self._hiding_from_scans(write, tracker):
                move(place, write.real, replace, moved)
        except OSError as error:
            self._keep_in_store(place, write, tracker, error.strerror or "the copy failed")

    def _supersede_stopped_release(
        self, root: Path, write: PendingWrite, tracker: WriteTracker
    ) -> None:
        """Let this write replace a real file that a stopped release wrote earlier.

        During a reload, the old and the new release may both save the same file. The later save
        gets the name, and the other is kept beside it. Without this rule, the running release would
        be in conflict for as long as it ran, and the next one would start from the stopped
        release's file.
        """
        file, writer = tracker.files.get(write.path), self._outputs.writer_of(write.real)
        if writer is None or writer == root or os.path.exists(writer / TRACKER_FILE):
            return
        status, own = os.lstat(write.real), os.lstat(f"{root}{write.path}")
        is_later = own.st_mtime_ns > status.st_mtime_ns and not stat.S_ISDIR(own.st_mode)
        if (
            not is_later
            or (file and real_file_is_unchanged(file))
            or is_open_for_writing(write.real)
        ):
            return
        if content_id(write.real) != content_id(f"{root}{write.path}"):
            with self._hiding_from_scans(
                PendingWrite(write.path, other := name_beside(write.real)), tracker
            ):
                copy_into_place(write.real, other)
                self._note_output(other, root, write, tracker)
            text = "model %r wrote %r, and so did a release that has stopped; that one's is now %r"
            logger.warning(text, tracker.model, write.real, other)
        tracker.add(write.path, TrackedFile(write.real, size_and_time(status)))

    def _keep_in_store(
        self, path: str, write: PendingWrite, tracker: WriteTracker, cause: str
    ) -> None:
        """Move an entry that the real folder will not take to the store's kept/, and log that."""
        place = f"{self._kept}/{tracker.model[:50]}-{secrets.token_hex(4)}{write.path}"
        text = "model %r wrote %r, which cannot be put there (%s); %s"
        try:
            os.makedirs(os.path.dirname(place), 0o700)
            move(path, place, False, lambda wanted, given: None)
        except OSError as error:
            outcome = (
                f"it is lost, since the release store cannot keep it either ({error.strerror})"
            )
            logger.error(text, tracker.model, write.real, cause, outcome)
        else:
            logger.warning(text, tracker.model, write.real, cause, f"it is kept as {place!r}")

    def _hiding_from_scans(
        self, write: PendingWrite, tracker: WriteTracker
    ) -> AbstractContextManager[None]:
        """Keep a scan from taking a write through a link for a change to the model."""
        target = tracker.target_of(write.path)
        return self._outputs.writing(tracker.model, target, write.real) if target else nullcontext()

    def _note_output(
        self, real: str, root: Path, write: PendingWrite, tracker: WriteTracker
    ) -> None:
        """Record a real file as an output, if it was written through one of the model's links."""
        if tracker.target_of(write.path):
            self._outputs.note(real, root)

    def _follow_removals(self, root: Path, tracker: WriteTracker, delay_s: float) -> None:
        """Remove the real copies of the entries that the model created and has since removed.

        A real file that something else has changed is kept, and so is a folder that is not empty.
        """
        now_s = time.monotonic()
        # In reverse order, a folder's entries are removed before the folder.
        for path, gone_s in reversed(list(tracker.new.items())):
            if os.path.lexists(f"{root}{path}"):
                tracker.new[path] = None
                continue
            # A saved time may be from before a reboot, and so seem to be in the future.
            tracker.new[path] = gone_s = min(gone_s or now_s, now_s)
            if now_s - gone_s < delay_s or not os.path.exists(root / TRACKER_FILE):
                continue
            with suppress(OSError):
                if path in tracker.folders:
                    os.rmdir(tracker.folders[path].original)
                elif real_file_is_unchanged(file := tracker.files[path]):
                    os.unlink(file.original)
                    self._outputs.forget(file.original)
            tracker.forget(path)


def _may_replace(write: PendingWrite, tracker: WriteTracker) -> bool:
    """Whether a write may overwrite the real file: only a tracked one that nothing else changed.

    Raises `PermissionError` for a file that the model could not have written itself.
    """
    file = tracker.files.get(write.path)
    if file is None or not real_file_is_unchanged(file):
        return False
    is_protected = not (os.path.islink(write.real) or _is_writable(write.real))
    # A rename would succeed whatever the file's mode, so the mode is checked here.
    if is_protected and write.path not in tracker.new:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return True


def _is_writable(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)
