"""Which parts of the core have something to do, now or later."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Final, Protocol

NEVER: Final = 1 << 62
MILLISECOND_NS: Final = 10**6
SECOND_NS: Final = 10**9


class Actor(Protocol):
    def advance(self, now_ns: int) -> None:
        """Do what is due, and ask to be woken for what is not. May be called needlessly."""


class Alarm:
    """An actor that calls a function, for a part that needs a timer besides its own."""

    def __init__(self, call: Callable[[int], None]) -> None:
        self._call = call

    def advance(self, now_ns: int) -> None:
        self._call(now_ns)


class Timers:
    """Each actor has one alarm, which only moves earlier: a later one costs nothing to ask for."""

    def __init__(self) -> None:
        self.now_ns = 0
        self._due: dict[Actor, None] = {}
        self._last: dict[Actor, None] = {}
        self._alarms: dict[Actor, int] = {}
        self._heap: list[tuple[int, int, Actor]] = []  # Holds superseded alarms too.
        self._order = count()

    def set_time(self, now_ns: int) -> None:
        self.now_ns = now_ns

    def wake(self, actor: Actor) -> None:
        self._due[actor] = None

    def wake_last(self, actor: Actor) -> None:
        """In this turn, once no other has anything left to do."""
        self._last[actor] = None

    def wake_at(self, actor: Actor, deadline_ns: int) -> None:
        if deadline_ns >= self._alarms.get(actor, NEVER):
            return
        self._alarms[actor] = deadline_ns
        heappush(self._heap, (deadline_ns, next(self._order), actor))
        if len(self._heap) > 2 * len(self._alarms) + 64:
            self._heap = [(at, next(self._order), one) for one, at in self._alarms.items()]
            heapify(self._heap)

    def cancel(self, actor: Actor) -> None:
        self._alarms.pop(actor, None)

    def next_deadline_ns(self) -> int:
        if self._due or self._last:
            return self.now_ns
        return self._heap[0][0] if self._heap else NEVER

    def run(self, now_ns: int) -> None:
        self.now_ns = now_ns
        while self._heap and self._heap[0][0] <= now_ns:
            deadline_ns, _, actor = heappop(self._heap)
            if self._alarms.get(actor) == deadline_ns:
                del self._alarms[actor]
                self._due[actor] = None
        while self._due or self._last:
            if self._due:
                due, self._due = self._due, {}
            else:
                due, self._last = self._last, {}
            for actor in due:
                actor.advance(now_ns)
