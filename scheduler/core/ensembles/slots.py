"""`max_inflight_requests`."""

from collections import OrderedDict

from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.timers import Actor, Timers


class StepSlots:
    """Bounds how many requests are at one step of an ensemble. Those who wait go in order."""

    def __init__(self, slots: int, timers: Timers) -> None:
        self.holders: dict[Job, None] = {}
        self._slots = slots
        self._timers = timers
        self._line: OrderedDict[Actor, None] = OrderedDict()

    @property
    def full(self) -> bool:
        return len(self.holders) == self._slots

    def take(self, actor: Actor, job: Job) -> bool:
        """If this returns False, the actor is woken when it would not."""
        self._line.setdefault(actor)
        if self.full or next(iter(self._line)) is not actor:
            return False
        self.holders[job] = None
        self.stop_waiting(actor)
        return True

    def give_back(self, job: Job) -> None:
        self.holders.pop(job, None)
        self._wake_first()

    def stop_waiting(self, actor: Actor) -> None:
        self._line.pop(actor, None)
        self._wake_first()

    def _wake_first(self) -> None:
        if self._line and not self.full:
            self._timers.wake(next(iter(self._line)))
