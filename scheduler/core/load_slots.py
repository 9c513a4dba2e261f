"""Bounds how many new workers load at once. Replacements do not wait for a slot."""

from itertools import islice

from shoal.scheduler.core.agenda import Actor, Agenda


class LoadSlots:
    def __init__(self, slots: int, agenda: Agenda) -> None:
        self._slots = slots
        self._agenda = agenda
        self._line: dict[Actor, None] = {}  # The first `slots` of these hold one.

    def take(self, actor: Actor) -> bool:
        """If this returns False, the actor is woken when it would not."""
        self._line.setdefault(actor)
        return actor in self._holders()

    def leave(self, actor: Actor) -> None:
        if actor in self._line:
            del self._line[actor]
            for holder in self._holders():
                self._agenda.wake(holder)

    def _holders(self) -> list[Actor]:
        return list(islice(self._line, self._slots))
