"""Has the shell scan the repository, one scan at a time, so that changes apply in their order."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Final

from msgspec import Struct

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.routing.directory import ModelDirectory
from shoal.scheduler.core.timers import SECOND_NS, Timers

SCAN_LIMIT_NS: Final = 120 * SECOND_NS  # A scan that takes longer fails, and the next one begins.
MAX_WAITING_SCANS: Final = 256
MAX_WAITING_UPLOAD_BYTES: Final = 1 << 30
TOO_MANY_REQUESTS: Final = Failure("too many repository requests are waiting", Code.UNAVAILABLE)

# Makes a `Scan` with the given ticket. It is called only when the scan's turn has come, because
# what to read depends on which models are loaded by then.
PlanScan = Callable[[int], Scan]
OnScanned = Callable[[Scan, Scanned], None]


class _QueuedScan(Struct):
    plan: PlanScan
    on_scanned: OnScanned
    size_bytes: int  # The size of the uploaded files that wait in memory with it.


class ScanQueue:
    """The scans that have been asked for. The shell works on the oldest."""

    def __init__(self, timers: Timers, outbox: Outbox, directory: ModelDirectory) -> None:
        self._timers = timers
        self._outbox = outbox
        self._directory = directory
        self._tickets = count(1)
        self._queue: deque[_QueuedScan] = deque()  # The running scan stays first until it ends.
        self._running: Scan | None = None
        self._deadline_ns = 0

    @property
    def full(self) -> bool:
        upload_bytes = sum(queued.size_bytes for queued in self._queue)
        return len(self._queue) >= MAX_WAITING_SCANS or upload_bytes >= MAX_WAITING_UPLOAD_BYTES

    def request(self, plan: PlanScan, on_scanned: OnScanned, size_bytes: int = 0) -> None:
        """Queue a scan. `on_scanned` is always called, with an error if the scan has failed."""
        self._queue.append(_QueuedScan(plan, on_scanned, size_bytes))
        self._timers.wake(self)

    def scanned(self, result: Scanned) -> None:
        """Take the shell's result. It is ignored if the scan has already run out of time."""
        scan = self._running
        if scan is not None and scan.ticket == result.ticket:
            self._running = None
            if result.listing:
                self._directory.set_listing(result.listing)
            self._queue.popleft().on_scanned(scan, result)
            self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        if self._running is not None and now_ns >= self._deadline_ns:
            error = f"reading the repository took longer than {SCAN_LIMIT_NS // SECOND_NS} s"
            self.scanned(Scanned(self._running.ticket, error=error))
        if self._running is None and self._queue:
            self._running = self._queue[0].plan(next(self._tickets))
            self._deadline_ns = now_ns + SCAN_LIMIT_NS
            self._outbox.do(self._running)
        if self._running is not None:
            self._timers.wake_at(self, self._deadline_ns)
