"""Times at which something is to be done about a job, if it is still waiting."""

from heapq import heapify, heappop, heappush
from itertools import count

from shoal.scheduler.core.requests.job import Job, JobQueue
from shoal.scheduler.core.timers import NEVER


class Timeouts:
    """A job that leaves its queue is not looked for. Its entry is passed over, or swept up."""

    def __init__(self, owner: JobQueue) -> None:
        self.next_ns = NEVER
        self._owner = owner
        self._heap: list[tuple[int, int, Job]] = []
        self._order = count()
        self._sweep_at = 0

    def add(self, job: Job, time_ns: int) -> None:
        for _ in range(2):  # Jobs mostly leave in order, so this spares a long queue its sweeps.
            if self._heap and not self._waits(self._heap[0][2]):
                heappop(self._heap)
        if len(self._heap) >= self._sweep_at:
            self._heap = [entry for entry in self._heap if self._waits(entry[2])]
            heapify(self._heap)
            self._sweep_at = 2 * len(self._heap) + 64
        heappush(self._heap, (time_ns, next(self._order), job))
        self.next_ns = self._heap[0][0]

    def take(self, now_ns: int) -> Job | None:
        while self.next_ns <= now_ns:
            job = heappop(self._heap)[2]
            self.next_ns = self._heap[0][0] if self._heap else NEVER
            if self._waits(job):
                return job
        return None

    def _waits(self, job: Job) -> bool:
        return job.queue is self._owner and not job.suspect
