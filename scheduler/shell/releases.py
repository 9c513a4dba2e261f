"""Performs the core's effects on the release store, all of them off the loop."""

import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final, Generic, TypeVar

from shoal.scheduler.core import events
from shoal.scheduler.core.events import Event
from shoal.scheduler.store.inventory import WorkingFolder
from shoal.scheduler.store.jobs import Job, Jobs, Result
from shoal.scheduler.store.progress import Progress
from shoal.scheduler.store.store import ReleaseStore

logger = logging.getLogger(__name__)

FLUSH_LIMIT_S: Final = 10.0  # For saving the history at exit.
WRITE_BACK_INTERVAL_S: Final = 1.0  # Or longer, so that it takes next to no processor time:
_PLACES_PER_S: Final = 500  # It looks at this many files and folders a second, at most.

_Order = TypeVar("_Order")
_Collection = tuple[events.Retain, list[WorkingFolder]]  # With the leases that it ends.


class Releases:
    """`post` has the loop call back, and `emit`, on the loop, gives the core an event.

    A working folder must not be removed between a thread handing it out and the core saying that
    it keeps it. So it is leased until the first `Retain` that follows the delivery of its event.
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
        self._jobs = Jobs()
        self._collector = _NewestWins(self._collect, _merged)
        self._saver = _NewestWins(self._save, lambda older, newer: newer)
        self._unsaved: events.SaveHistory | None = None  # The newest, if writing it failed.
        # These belong to the loop.
        self._delivered: list[WorkingFolder] = []
        self._next_collection: _Collection | None = None
        self._environment_digests: dict[str, tuple[str, str]] = {}  # With the source's directory.
        self._closed = threading.Event()
        threading.Thread(target=store.tidy, daemon=True).start()
        threading.Thread(target=self._keep_writing_back, daemon=True).start()

    def deliver(self, event: Event, leased: Iterable[WorkingFolder] = ()) -> None:
        """From any thread: give the core an event that has the sources of these folders."""
        self._post(partial(self._deliver, event, leased))

    def take_snapshot(self, effect: events.TakeSnapshot) -> None:
        work = partial(self._store.take_snapshot, effect.draft, effect.override)
        self._submit(effect.ticket, effect.draft.name, work)

    def open_release(self, effect: events.OpenRelease) -> None:
        work = partial(self._store.open_release, effect.model, effect.release)
        self._submit(effect.ticket, effect.model, work)

    def retain(self, effect: events.Retain) -> None:
        # One turn of the loop can bring several, and only the last has surely seen every event.
        collection, self._delivered = (effect, self._delivered), []
        if self._next_collection is None:
            self._next_collection = collection
            self._post(self._start_collection)
        else:
            self._next_collection = _merged(self._next_collection, collection)

    def save_history(self, effect: events.SaveHistory) -> None:
        self._saver.submit(effect)

    def environment_digest(self, path: str) -> str:
        """Of the archive that a source's `environment` names. Empty if it has none."""
        return self._environment_digests.get(path, ("", ""))[0]

    def close(self) -> None:
        self._closed.set()
        self._jobs.stop()
        if self._saver.wait(FLUSH_LIMIT_S) and self._unsaved is not None:
            self._saver.submit(self._unsaved)
        if not self._saver.wait(FLUSH_LIMIT_S) or self._unsaved is not None:
            logger.error("the latest changes to the history of releases could not be saved")

    def _keep_writing_back(self) -> None:
        places = 0
        while not self._closed.wait(max(WRITE_BACK_INTERVAL_S, places / _PLACES_PER_S)):
            try:
                places = self._store.write_back()
            except Exception:
                logger.exception("the release store failed")

    def _submit(self, ticket: int, model: str, work: Callable[[Progress], Result]) -> None:
        def report(done_bytes: int, total_bytes: int) -> None:
            self.deliver(events.SnapshotProgress(ticket, done_bytes, total_bytes))

        def finish(result: Result) -> None:
            if isinstance(result, WorkingFolder):
                self.deliver(events.SnapshotReady(ticket, result.source), [result])
            else:
                self.deliver(events.SnapshotReady(ticket, result))

        self._jobs.submit(Job(model, work, report, finish))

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


class _NewestWins(Generic[_Order]):
    """Runs orders on a thread, one at a time. At most one waits: a newer one is merged into it."""

    def __init__(
        self, run: Callable[[_Order], None], merge: Callable[[_Order, _Order], _Order]
    ) -> None:
        self._run = run
        self._merge = merge
        self._changed = threading.Condition()
        self._waiting: _Order | None = None
        self._running = False

    def submit(self, order: _Order) -> None:
        with self._changed:
            self._waiting = order if self._waiting is None else self._merge(self._waiting, order)
            if not self._running:
                self._running = True
                threading.Thread(target=self._serve, daemon=True).start()

    def wait(self, limit_s: float) -> bool:
        """False if some order is still not done."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, limit_s)

    def _serve(self) -> None:
        while True:
            with self._changed:
                order, self._waiting = self._waiting, None
                if order is None:
                    self._running = False
                    self._changed.notify_all()
                    return
            try:
                self._run(order)
            except Exception:
                logger.exception("the release store failed")
