"""Limits how many new workers load at once. The replacement of a lost worker needs no slot."""

from itertools import islice

from shoal.scheduler.core.timers import Actor, Timers


class LoadSlots:
    """A line of instances, of which the first few may load."""

    def __init__(self, slots: int, timers: Timers) -> None:
        self._slots = slots
        self._timers = timers
        self._line: dict[Actor, None] = {}  # Those that hold a slot, followed by those that wait.

    def take(self, actor: Actor) -> bool:
        """Join the line. Return False if the actor must wait, and wake it when it has a slot."""
        self._line.setdefault(actor)
        return actor in self._holders()

    def leave(self, actor: Actor) -> None:
        """Give up a slot or a place in the line, if the actor has either."""
        if actor in self._line:
            del self._line[actor]
            for holder in self._holders():
                self._timers.wake(holder)

    def _holders(self) -> list[Actor]:
        return list(islice(self._line, self._slots))
