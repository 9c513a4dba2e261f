"""`max_inflight_requests`: a limit on the jobs that an ensemble has at each of its steps."""

from collections import OrderedDict

from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.timers import Actor, Timers


class StepSlots:
    """The slots of one step, shared by all of the ensemble's requests, which get them in order."""

    def __init__(self, slots: int, timers: Timers) -> None:
        self.holders: dict[Job, None] = {}  # The jobs that have a slot.
        self._slots = slots
        self._timers = timers
        self._line: OrderedDict[Actor, None] = OrderedDict()

    @property
    def full(self) -> bool:
        return len(self.holders) == self._slots

    def take(self, actor: Actor, job: Job) -> bool:
        """Give `job` a slot, or return False and wake `actor` when it is next and one is free."""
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
