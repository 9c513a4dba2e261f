"""The shell's event loop: epoll, a few timers, and signals delivered as ordinary callbacks.

The loop's clock, which the core uses too, leaves out any time in which the loop stood still:
because the process was stopped, its container or machine was frozen, or one turn took very long.
Peers could not be heard or served during such a stall, so it must not count towards their timeouts.
"""

import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final

Handler = Callable[[], None]
_Ready = list[tuple[int, int]]  # What epoll returns: descriptors, each with its event mask.

_EPOLL_STEP_NS: Final = 10**6  # The resolution of epoll's timeout.
# With so few events, epoll's buffer fits Python's fast allocator for small objects. Any further
# events are handled in the next turn.
_MAX_EVENTS: Final = 32
# A stall is noticed only if it outlasts the sleep that it began in, so no sleep is long.
_MAX_WAIT_NS: Final = 500 * 10**6
# A turn that begins later than this is taken to follow a stall.
_MAX_LATENESS_NS: Final = 250 * 10**6
# This much of a stall does count, so that the clock advances even if every turn is late.
_COUNTED_STALL_NS: Final = 50 * 10**6
# One short wait for the worker's reply, and one for the next request.
_SHORT_WAITS_BEFORE_POLLING: Final = 2
# After a poll that finds nothing, polling pauses for this many times the length of that poll.
_MISSED_POLL_PENALTY: Final = 20


class BusyPoll:
    """Decides when the reactor should poll for its next message instead of sleeping.

    Waking an idle CPU core takes longer than the scheduler's whole part in a small request, and the
    code then runs with cold caches. Polling avoids that, but it pays off only while messages follow
    each other closely and no other process wants the core. So polling starts after a few short
    waits in a row, and stops at the first long one.
    """

    def __init__(self, window_ns: int) -> None:
        self._window_ns = window_ns
        self._short_waits = 0
        self._paused_until_ns = 0

    def allowance_ns(self, now_ns: int) -> int:
        """How long the next wait may poll before it sleeps."""
        pays_off = (
            self._short_waits >= _SHORT_WAITS_BEFORE_POLLING and now_ns >= self._paused_until_ns
        )
        return self._window_ns if pays_off else 0

    def waited(self, began_ns: int, polled_ns: int, ended_ns: int) -> None:
        """Record a wait, of which the first `polled_ns` were spent polling.

        A wait outlasts the window if no message came, or if another process took the core.
        """
        short = ended_ns - began_ns < self._window_ns
        self._short_waits = self._short_waits + 1 if short else 0
        if not short:
            self._paused_until_ns = max(
                self._paused_until_ns, ended_ns + _MISSED_POLL_PENALTY * polled_ns
            )


class Reactor:
    """Calls handlers for descriptors, timers and signals. Only `post` is thread-safe."""

    def __init__(self, busy_poll_ns: int = 0) -> None:
        self.now_ns = time.monotonic_ns()  # When this turn began.
        self._on_resume: Callable[[int], None] = lambda stalled_ns: None
        self._lag_ns = 0  # How far this loop's clock is behind the monotonic clock.
        self._busy_poll = BusyPoll(busy_poll_ns)
        self._epoll = select.epoll()
        self._handlers: dict[int, Handler] = {}
        # Descriptors that were unwatched during this turn. Their remaining events are skipped,
        # because a new file may already have the same number.
        self._unwatched: set[int] = set()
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
        self._unwatched.add(descriptor)
        self._epoll.unregister(descriptor)

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        """Call back once, `delay_s` after the beginning of this turn."""
        self._timers.append((self.now_ns + int(delay_s * 1e9), callback))
        self._timers.sort(key=lambda timer: timer[0])

    def post(self, callback: Callable[[], None]) -> None:
        """Have the loop call back soon. Safe from any thread, and from a signal handler."""
        self._posted.append(callback)
        with suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def on_signal(self, number: signal.Signals, callback: Callable[[], None]) -> None:
        signal.signal(number, lambda number, frame: self.post(callback))

    def on_resume(self, callback: Callable[[int], None]) -> None:
        """After each stall, call back with the nanoseconds that the clock has left out."""
        self._on_resume = callback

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
            now_ns = self._skip_stall(now_ns)
            ready = self._epoll.poll(0, _MAX_EVENTS)  # An interrupted wait reports nothing.
        self.now_ns = now_ns
        self._unwatched.clear()
        for descriptor, _ in ready:
            if descriptor not in self._unwatched:
                self._handlers[descriptor]()
        while timers and timers[0][0] <= now_ns:
            timers.pop(0)[1]()

    def _skip_stall(self, now_ns: int) -> int:
        """Set the clock back to just after the last turn, and return the new time."""
        self.now_ns += _COUNTED_STALL_NS
        stalled_ns = now_ns - self.now_ns
        self._lag_ns += stalled_ns
        self._on_resume(stalled_ns)
        return self.now_ns

    def _sleep(self, deadline_ns: int) -> _Ready:
        """Wait for events until the deadline, which is on the monotonic clock."""
        wait_ns = deadline_ns - time.monotonic_ns()
        if wait_ns >= 2 * _EPOLL_STEP_NS:
            return self._epoll.poll((wait_ns - _EPOLL_STEP_NS) / 1e9, _MAX_EVENTS)
        # epoll rounds its timeout up to milliseconds, which is too coarse for a queue delay of 100
        # µs. select is exact.
        select.select([self._epoll], [], [], max(wait_ns, 0) / 1e9)
        return self._epoll.poll(0, _MAX_EVENTS)

    def _poll_or_sleep(self, deadline_ns: int) -> _Ready:
        """Like `_sleep`, but first poll for as long as `BusyPoll` allows."""
        now_ns = began_ns = time.monotonic_ns()
        until_ns = min(began_ns + self._busy_poll.allowance_ns(began_ns), deadline_ns)
        ready: _Ready = []
        while now_ns < until_ns and not (ready := self._epoll.poll(0, _MAX_EVENTS)):
            os.sched_yield()  # The process that we are waiting for may need this CPU core.
            now_ns = time.monotonic_ns()
        ready = ready or self._sleep(deadline_ns)
        self._busy_poll.waited(began_ns, now_ns - began_ns, time.monotonic_ns())
        return ready

    def _run_posted(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._wake_read, 65536)
        while self._posted:
            self._posted.popleft()()
