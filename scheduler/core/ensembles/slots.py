"""`max_inflight_requests`."""

from collections import OrderedDict

from shoal.scheduler.core.agenda import Actor, Agenda


class Slots:
    """Bounds how many requests are at one step of an ensemble. Those who wait go in order."""

    def __init__(self, slots: int, agenda: Agenda) -> None:
        self._free = slots
        self._agenda = agenda
        self._line: OrderedDict[Actor, None] = OrderedDict()

    def take(self, actor: Actor) -> bool:
        """If this returns False, the actor is woken when it would not."""
        self._line.setdefault(actor)
        if not self._free or next(iter(self._line)) is not actor:
            return False
        self._free -= 1
        self.stop_waiting(actor)
        return True

    def give_back(self) -> None:
        self._free += 1
        self._wake_first()

    def stop_waiting(self, actor: Actor) -> None:
        self._line.pop(actor, None)
        self._wake_first()

    def _wake_first(self) -> None:
        if self._free and self._line:
            self._agenda.wake(next(iter(self._line)))
