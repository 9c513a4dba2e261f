"""Bounds how many new workers load at once. Replacements do not wait for a slot."""

from itertools import islice

from shoal.scheduler.core.timers import Actor, Timers


class LoadSlots:
    def __init__(self, slots: int, timers: Timers) -> None:
        self._slots = slots
        self._timers = timers
        self._line: dict[Actor, None] = {}  # The first `slots` of these hold one.

    def take(self, actor: Actor) -> bool:
        """If this returns False, the actor is woken when it would not."""
        self._line.setdefault(actor)
        return actor in self._holders()

    def leave(self, actor: Actor) -> None:
        if actor in self._line:
            del self._line[actor]
            for holder in self._holders():
                self._timers.wake(holder)

    def _holders(self) -> list[Actor]:
        return list(islice(self._line, self._slots))
