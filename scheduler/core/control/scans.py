"""Repository scans, one at a time, so that changes apply in the order that they were asked for."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Final

from msgspec import Struct

from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.routing.directory import ModelDirectory
from shoal.scheduler.core.timers import SECOND_NS, Timers

SCAN_LIMIT_NS: Final = 120 * SECOND_NS
MAX_WAITING_SCANS: Final = 256
MAX_WAITING_UPLOAD_BYTES: Final = 1 << 30


class _Turn(Struct):
    plan: Callable[[int], Scan]  # Called with the ticket, when the turn comes.
    finish: Callable[[Scan, Scanned], None]
    size_bytes: int


class Scans:
    def __init__(self, timers: Timers, outbox: Outbox, directory: ModelDirectory) -> None:
        self._timers = timers
        self._outbox = outbox
        self._directory = directory
        self._tickets = count(1)
        self._turns: deque[_Turn] = deque()
        self._running: Scan | None = None
        self._deadline_ns = 0

    @property
    def full(self) -> bool:
        upload_bytes = sum(turn.size_bytes for turn in self._turns)
        return len(self._turns) >= MAX_WAITING_SCANS or upload_bytes >= MAX_WAITING_UPLOAD_BYTES

    def request(
        self,
        plan: Callable[[int], Scan],
        finish: Callable[[Scan, Scanned], None],
        size_bytes: int = 0,
    ) -> None:
        self._turns.append(_Turn(plan, finish, size_bytes))
        self._timers.wake(self)

    def scanned(self, result: Scanned) -> None:
        scan = self._running
        if scan is not None and scan.ticket == result.ticket:
            self._running = None
            if result.listing:
                self._directory.set_listing(result.listing)
            self._turns.popleft().finish(scan, result)
            self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        if self._running is not None and now_ns >= self._deadline_ns:
            error = f"reading the repository took longer than {SCAN_LIMIT_NS // SECOND_NS} s"
            self.scanned(Scanned(self._running.ticket, error=error))
        if self._running is None and self._turns:
            self._running = self._turns[0].plan(next(self._tickets))
            self._deadline_ns = now_ns + SCAN_LIMIT_NS
            self._outbox.do(self._running)
        if self._running is not None:
            self._timers.wake_at(self, self._deadline_ns)
