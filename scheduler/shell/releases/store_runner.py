"""Performs the core's effects on the release store, on threads, and turns results into events."""

import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final, Generic, TypeVar

from shoal.scheduler.core import events
from shoal.scheduler.core.events import Event
from shoal.scheduler.store.inventory import WorkingFolder
from shoal.scheduler.store.jobs import StoreJob, StoreJobPool, StoreJobResult
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.store import ReleaseStore

logger = logging.getLogger(__name__)

FLUSH_LIMIT_S: Final = 10.0  # The longest wait at exit for the history to be saved.
# The least time between two rounds of copying out models' writes.
WRITE_BACK_INTERVAL_S: Final = 1.0
# Rounds are spaced further apart if they would check more files and folders than this in a second,
# so that they take almost no processor time.
_MAX_CHECKED_PATHS_PER_S: Final = 500

_Task = TypeVar("_Task")
# A garbage collection of the store: what to keep, and the working folders whose leases end.
_Collection = tuple[events.Retain, list[WorkingFolder]]


class StoreRunner:
    """Connects the loop with the release store, whose methods block.

    `post` runs a callback on the loop from any thread. `emit` gives the core an event, and may be
    called only on the loop.

    A working folder must not be removed between the moment that a thread hands it out and the
    moment that the core says whether it needs it. So the folder is *leased* until the first
    `Retain` effect that follows the delivery of its event.
    """

    def __init__(
        self,
        store: ReleaseStore,
        post: Callable[[Callable[[], None]], None],
        emit: Callable[[Event], None],
    ) -> None:
        self._store = store
        self._post = post
        self._emit = emit
        self._jobs = StoreJobPool()
        self._collector = _CoalescingThread(self._collect, _merged)
        self._saver = _CoalescingThread(self._save, lambda older, newer: newer)
        self._unsaved: events.SaveHistory | None = None  # The newest history, if saving it failed.
        # Only the loop touches the next three fields.
        self._delivered: list[WorkingFolder] = []  # Leased folders that the core has been told of.
        self._next_collection: _Collection | None = None
        # For each environment archive: its digest, and the directory of a model that uses it.
        self._environment_digests: dict[str, tuple[str, str]] = {}
        self._closed = threading.Event()
        threading.Thread(target=store.tidy, daemon=True).start()
        threading.Thread(target=self._write_back_periodically, daemon=True).start()

    def deliver(self, event: Event, leased: Iterable[WorkingFolder] = ()) -> None:
        """From any thread, give the core an event that hands it the `leased` folders."""
        self._post(partial(self._deliver, event, leased))

    def take_snapshot(self, effect: events.TakeSnapshot) -> None:
        work = partial(self._store.take_snapshot, effect.draft, effect.override)
        self._submit(effect.ticket, effect.draft.name, work)

    def open_release(self, effect: events.OpenRelease) -> None:
        work = partial(self._store.open_release, effect.model, effect.release)
        self._submit(effect.ticket, effect.model, work)

    def retain(self, effect: events.Retain) -> None:
        # One turn of the loop can bring several `Retain` effects, and only the last is sure to
        # reflect every event. So they are merged, and the collection starts in the next turn.
        collection, self._delivered = (effect, self._delivered), []
        if self._next_collection is None:
            self._next_collection = collection
            self._post(self._start_collection)
        else:
            self._next_collection = _merged(self._next_collection, collection)

    def save_history(self, effect: events.SaveHistory) -> None:
        self._saver.submit(effect)

    def environment_digest(self, path: str) -> str:
        """The digest of the environment archive at `path`. Empty if none is known."""
        return self._environment_digests.get(path, ("", ""))[0]

    def close(self) -> None:
        """Abandon the snapshots under way, and make sure that the newest history is on disk."""
        self._closed.set()
        self._jobs.stop()
        if self._saver.wait(FLUSH_LIMIT_S) and self._unsaved is not None:
            self._saver.submit(self._unsaved)
        if not self._saver.wait(FLUSH_LIMIT_S) or self._unsaved is not None:
            logger.error("the latest changes to the history of releases could not be saved")

    def _write_back_periodically(self) -> None:
        path_count = 0
        while not self._closed.wait(
            max(WRITE_BACK_INTERVAL_S, path_count / _MAX_CHECKED_PATHS_PER_S)
        ):
            try:
                path_count = self._store.write_back()
            except Exception:
                logger.exception("the release store failed")

    def _submit(self, ticket: int, model: str, work: Callable[[Progress], StoreJobResult]) -> None:
        def report(done_bytes: int, total_bytes: int) -> None:
            self.deliver(events.SnapshotProgress(ticket, done_bytes, total_bytes))

        def finish(result: StoreJobResult) -> None:
            if isinstance(result, WorkingFolder):
                self.deliver(events.SnapshotReady(ticket, result.source), [result])
            else:
                self.deliver(events.SnapshotReady(ticket, result))

        self._jobs.submit(StoreJob(model, work, report, finish))

    def _deliver(self, event: Event, leased: Iterable[WorkingFolder]) -> None:
        for working in leased:
            self._delivered.append(working)
            source = working.source
            if digest := source.files.environment_digest:
                self._environment_digests[source.environment] = digest, source.directory
        self._emit(event)

    def _start_collection(self) -> None:
        assert self._next_collection is not None
        collection, self._next_collection = self._next_collection, None
        kept = collection[0].directories.union(one.source.directory for one in self._delivered)
        self._environment_digests = {
            path: entry for path, entry in self._environment_digests.items() if entry[1] in kept
        }
        self._collector.submit(collection)

    def _collect(self, collection: _Collection) -> None:
        self.deliver(events.StoreCollected(self._store.collect(*collection)))

    def _save(self, effect: events.SaveHistory) -> None:
        try:
            self._store.save_history(effect.history)
        except OSError as error:
            self._unsaved = effect
            self.deliver(events.HistorySaved(effect.ticket, error.strerror or str(error)))
        else:
            self._unsaved = None
            self.deliver(events.HistorySaved(effect.ticket))


def _merged(older: _Collection, newer: _Collection) -> _Collection:
    return newer[0], older[1] + newer[1]


class _CoalescingThread(Generic[_Task]):
    """Runs tasks on a thread, one at a time. A new task is merged into the one that is waiting."""

    def __init__(
        self, run: Callable[[_Task], None], merge: Callable[[_Task, _Task], _Task]
    ) -> None:
        self._run = run
        self._merge = merge
        self._changed = threading.Condition()
        self._waiting: _Task | None = None
        self._running = False

    def submit(self, task: _Task) -> None:
        with self._changed:
            self._waiting = task if self._waiting is None else self._merge(self._waiting, task)
            if not self._running:
                self._running = True
                threading.Thread(target=self._serve, daemon=True).start()

    def wait(self, limit_s: float) -> bool:
        """Wait until every task is done. Returns False if the time ran out first."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, limit_s)

    def _serve(self) -> None:
        while True:
            with self._changed:
                task, self._waiting = self._waiting, None
                if task is None:
                    self._running = False
                    self._changed.notify_all()
                    return
            try:
                self._run(task)
            except Exception:
                logger.exception("the release store failed")
