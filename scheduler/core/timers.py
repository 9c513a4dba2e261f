"""Keeps track of which parts of the core have something to do, in this turn or at a later time."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Final, Protocol

NEVER: Final = 1 << 62  # A time later than any other, so that `min` needs no special case.
MILLISECOND_NS: Final = 10**6
SECOND_NS: Final = 10**9


class Actor(Protocol):
    """Any part of the core that `Timers` can wake."""

    def advance(self, now_ns: int) -> None:
        """Do what is due, and ask to be woken for the rest. It may be that nothing is due."""


class Alarm:
    """An actor that calls a function, for a part that needs a timer besides its own."""

    def __init__(self, call: Callable[[int], None]) -> None:
        self._call = call

    def advance(self, now_ns: int) -> None:
        self._call(now_ns)


class Timers:
    """Calls each actor's `advance` when the actor has asked for it.

    An actor has at most one wake-up time, which only ever moves earlier. Asking for a later time
    does nothing, and so is cheap enough for every batch. In return, an actor may be woken early,
    and must then ask again.
    """

    def __init__(self) -> None:
        self.now_ns = 0  # The time of the present turn, which every part reads from here.
        self._due: dict[Actor, None] = {}  # The actors to wake in this turn.
        self._last: dict[Actor, None] = {}  # The actors to wake after those.
        self._wake_times: dict[Actor, int] = {}
        # The same, ordered by time. An entry that no longer matches `_wake_times` is skipped.
        self._heap: list[tuple[int, int, Actor]] = []
        self._order = count()  # Breaks ties in the heap, since actors cannot be compared.

    def set_time(self, now_ns: int) -> None:
        self.now_ns = now_ns

    def wake(self, actor: Actor) -> None:
        """Wake the actor in this turn, after all the events have been handled."""
        self._due[actor] = None

    def wake_last(self, actor: Actor) -> None:
        """Wake the actor in this turn, once no ordinary wake-up is left."""
        self._last[actor] = None

    def wake_at(self, actor: Actor, deadline_ns: int) -> None:
        """Wake the actor at `deadline_ns`, unless it has an earlier wake-up time already."""
        if deadline_ns >= self._wake_times.get(actor, NEVER):
            return
        self._wake_times[actor] = deadline_ns
        heappush(self._heap, (deadline_ns, next(self._order), actor))
        if len(self._heap) > 2 * len(self._wake_times) + 64:  # Drop the stale entries.
            self._heap = [(at, next(self._order), one) for one, at in self._wake_times.items()]
            heapify(self._heap)

    def cancel(self, actor: Actor) -> None:
        """Remove the actor's wake-up time. A wake-up in this turn still happens."""
        self._wake_times.pop(actor, None)

    def next_deadline_ns(self) -> int:
        if self._due or self._last:
            return self.now_ns
        return self._heap[0][0] if self._heap else NEVER

    def run(self, now_ns: int) -> None:
        """Wake every actor that is due, then every actor that those wake, until none is left."""
        self.now_ns = now_ns
        while self._heap and self._heap[0][0] <= now_ns:
            deadline_ns, _, actor = heappop(self._heap)
            if self._wake_times.get(actor) == deadline_ns:
                del self._wake_times[actor]
                self._due[actor] = None
        while self._due or self._last:
            if self._due:
                due, self._due = self._due, {}
            else:
                due, self._last = self._last, {}
            for actor in due:
                actor.advance(now_ns)
