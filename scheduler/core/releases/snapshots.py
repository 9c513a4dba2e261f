"""Asks the release store for snapshots and for stored releases, and follows its progress."""

from collections.abc import Callable
from itertools import count
from typing import Final

from msgspec import Struct

from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.ipc.reports.overview import SnapshotReport
from shoal.log.records import Subject
from shoal.scheduler.core.events import OpenRelease, SnapshotProgress, SnapshotReady, TakeSnapshot
from shoal.scheduler.core.models.orders import ScannedModel
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.timers import SECOND_NS, Timers

# All tasks fail if none makes progress for this long. The limit is shared because they compete for
# the same disk, so one may rightly stand still while another runs.
STALL_LIMIT_NS: Final = 120 * SECOND_NS
_LOG_INTERVAL_NS: Final = 5 * SECOND_NS


class _StoreTask(Struct):
    """A snapshot that is being taken, or a release that is being opened."""

    model: str
    on_ready: Callable[[ScannedModel], None]
    done_bytes: int = 0
    total_bytes: int = 0
    next_log_ns: int = 0


class Snapshots:
    """The store's unfinished tasks. Each calls back once, with a source or a `BrokenModel`."""

    def __init__(self, timers: Timers, outbox: Outbox) -> None:
        self._timers = timers
        self._outbox = outbox
        self._tickets = count(1)
        self._tasks: dict[int, _StoreTask] = {}  # By ticket.
        self._last_progress_ns = 0

    def take(
        self,
        draft: ModelSource,
        override: Override | None,
        on_ready: Callable[[ScannedModel], None],
    ) -> None:
        """Have the store copy the files of a draft into a release."""
        self._outbox.do(TakeSnapshot(self._begin(draft.name, on_ready), draft, override))

    def open(self, model: str, release: str, on_ready: Callable[[ScannedModel], None]) -> None:
        """Have the store make an earlier release ready to run."""
        self._outbox.do(OpenRelease(self._begin(model, on_ready), model, release))

    def progress(self, event: SnapshotProgress) -> None:
        self._last_progress_ns = now_ns = self._timers.now_ns
        if (task := self._tasks.get(event.ticket)) is None:
            return
        task.done_bytes, task.total_bytes = event.done_bytes, event.total_bytes
        if now_ns >= task.next_log_ns:
            task.next_log_ns = now_ns + _LOG_INTERVAL_NS
            amount = f"{task.done_bytes >> 20} of {task.total_bytes >> 20} MiB"
            text = f"taking a snapshot of model {task.model!r}: {amount}"
            self._outbox.info(text, Subject(task.model))

    def ready(self, event: SnapshotReady) -> None:
        self._last_progress_ns = self._timers.now_ns
        if task := self._tasks.pop(event.ticket, None):
            task.on_ready(event.model)

    def reports(self) -> list[SnapshotReport]:
        """Describe the snapshots that have taken long enough to report progress."""
        tasks = [task for task in self._tasks.values() if task.total_bytes]
        return [SnapshotReport(one.model, one.done_bytes, one.total_bytes) for one in tasks]

    def fail_all(self, reason: str) -> None:
        tasks, self._tasks = self._tasks, {}
        for task in tasks.values():
            task.on_ready(BrokenModel(task.model, reason))

    def advance(self, now_ns: int) -> None:
        if now_ns >= self._last_progress_ns + STALL_LIMIT_NS:
            self.fail_all(f"reading its files made no progress for {STALL_LIMIT_NS // SECOND_NS} s")
        elif self._tasks:
            self._timers.wake_at(self, self._last_progress_ns + STALL_LIMIT_NS)

    def _begin(self, model: str, on_ready: Callable[[ScannedModel], None]) -> int:
        if not self._tasks:
            self._last_progress_ns = self._timers.now_ns
        ticket = next(self._tickets)
        self._tasks[ticket] = _StoreTask(model, on_ready)
        self._timers.wake(self)
        return ticket
