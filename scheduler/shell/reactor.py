"""The shell's event loop: epoll, a few timers, and signals as ordinary events.

Its clock, which is also the core's, leaves out the time in which the loop stood still: because the
process was stopped, its container or machine was frozen, or a turn took very long. Peers could not
be heard or served in that time, so it must not count against them.
"""

import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from shoal.scheduler.shell.busy_poll import BusyPoll

Handler = Callable[[], None]
_Ready = list[tuple[int, int]]  # Descriptors, and their events.

_EPOLL_STEP_NS: Final = 10**6
_MAX_EVENTS: Final = 32  # So few fit in Python's own allocator. Others come in the next turn.
# A freeze can be told from a sleep only once it has outlasted that sleep.
_MAX_WAIT_NS: Final = 500 * 10**6
_MAX_LATENESS_NS: Final = 250 * 10**6  # A turn that begins later than this follows a stall.
_STALL_COUNTS_NS: Final = 50 * 10**6  # So that time passes even if every turn is late.


class Reactor:
    def __init__(self, busy_poll_ns: int = 0) -> None:
        self.now_ns = time.monotonic_ns()  # When this turn began.
        self.on_resume: Callable[[int], None] = lambda stalled_ns: None
        self._lag_ns = 0  # Behind the monotonic clock.
        self._busy_poll = BusyPoll(busy_poll_ns)
        self._epoll = select.epoll()
        self._handlers: dict[int, Handler] = {}
        self._stale: set[int] = set()  # Closed in this turn; another may have taken the number.
        self._timers: list[tuple[int, Callable[[], None]]] = []
        self._posted: deque[Callable[[], None]] = deque()
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        self.watch(self._wake_read, self._run_posted)

    def watch(self, descriptor: int, handler: Handler, writing: bool = False) -> None:
        """Call `handler` while the descriptor is ready, or its other end is closed."""
        self._handlers[descriptor] = handler
        self._epoll.register(descriptor, select.EPOLLOUT if writing else select.EPOLLIN)

    def unwatch(self, descriptor: int) -> None:
        del self._handlers[descriptor]
        self._stale.add(descriptor)
        self._epoll.unregister(descriptor)

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        """The delay counts from the beginning of this turn."""
        self._timers.append((self.now_ns + int(delay_s * 1e9), callback))
        self._timers.sort(key=lambda timer: timer[0])

    def post(self, callback: Callable[[], None]) -> None:
        """Have the loop call back. Safe from any thread, and from a signal handler."""
        self._posted.append(callback)
        with suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def on_signal(self, number: signal.Signals, callback: Callable[[], None]) -> None:
        signal.signal(number, lambda number, frame: self.post(callback))

    def turn(self, deadline_ns: int, may_poll: bool = False) -> None:
        """Wait for something to happen, at most until the deadline, and handle it."""
        timers = self._timers
        if timers and timers[0][0] < deadline_ns:
            deadline_ns = timers[0][0]
        if deadline_ns - self.now_ns > _MAX_WAIT_NS:
            deadline_ns = self.now_ns + _MAX_WAIT_NS
        wake_ns = deadline_ns + self._lag_ns
        ready = self._poll_or_sleep(wake_ns) if may_poll else self._sleep(wake_ns)
        now_ns = time.monotonic_ns() - self._lag_ns
        if now_ns - deadline_ns > _MAX_LATENESS_NS and now_ns - self.now_ns > _MAX_LATENESS_NS:
            now_ns = self._resume(now_ns)
            ready = self._epoll.poll(0, _MAX_EVENTS)  # An interrupted wait reports nothing.
        self.now_ns = now_ns
        self._stale.clear()
        for descriptor, _ in ready:
            if descriptor not in self._stale:
                self._handlers[descriptor]()
        while timers and timers[0][0] <= now_ns:
            timers.pop(0)[1]()

    def _resume(self, now_ns: int) -> int:
        """Set the clock back to just after the last turn, when the stall may have begun."""
        self.now_ns += _STALL_COUNTS_NS
        stalled_ns = now_ns - self.now_ns
        self._lag_ns += stalled_ns
        self.on_resume(stalled_ns)
        return self.now_ns

    def _sleep(self, deadline_ns: int) -> _Ready:
        """Here and in `_poll_or_sleep`, the deadline is on the monotonic clock."""
        wait_ns = deadline_ns - time.monotonic_ns()
        if wait_ns >= 2 * _EPOLL_STEP_NS:
            return self._epoll.poll((wait_ns - _EPOLL_STEP_NS) / 1e9, _MAX_EVENTS)
        # epoll rounds up to milliseconds, and a queue delay may be 100 µs.
        select.select([self._epoll], [], [], max(wait_ns, 0) / 1e9)
        return self._epoll.poll(0, _MAX_EVENTS)

    def _poll_or_sleep(self, deadline_ns: int) -> _Ready:
        now_ns = began_ns = time.monotonic_ns()
        until_ns = min(began_ns + self._busy_poll.allowance_ns(began_ns), deadline_ns)
        ready: _Ready = []
        while now_ns < until_ns and not (ready := self._epoll.poll(0, _MAX_EVENTS)):
            os.sched_yield()  # The process that it waits for may be on this core.
            now_ns = time.monotonic_ns()
        ready = ready or self._sleep(deadline_ns)
        self._busy_poll.waited(began_ns, now_ns - began_ns, time.monotonic_ns())
        return ready

    def _run_posted(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._wake_read, 65536)
        while self._posted:
            self._posted.popleft()()
