"""Finds the jobs of one queue that are still waiting when their time is up."""

from heapq import heapify, heappop, heappush
from itertools import count

from shoal.scheduler.core.requests.job import Job, JobQueue
from shoal.scheduler.core.timers import NEVER


class Timeouts:
    """A heap of jobs, by the time at which each times out.

    Most jobs leave the queue in time, and that must cost nothing. So their entries stay in the
    heap, and are skipped when they reach the top, or swept out when the heap has doubled in size.
    """

    def __init__(self, owner: JobQueue) -> None:
        self.next_ns = NEVER  # No job times out before this.
        self._owner = owner
        self._heap: list[tuple[int, int, Job]] = []
        self._order = count()  # Breaks ties, since jobs cannot be compared.
        self._sweep_at = 0  # The size of the heap at which it is next swept.

    def add(self, job: Job, time_ns: int) -> None:
        # Jobs mostly leave in order, so dropping stale entries from the top makes sweeps rare.
        for _ in range(2):
            if self._heap and not self._still_waiting(self._heap[0][2]):
                heappop(self._heap)
        if len(self._heap) >= self._sweep_at:
            self._heap = [entry for entry in self._heap if self._still_waiting(entry[2])]
            heapify(self._heap)
            self._sweep_at = 2 * len(self._heap) + 64
        heappush(self._heap, (time_ns, next(self._order), job))
        self.next_ns = self._heap[0][0]

    def take(self, now_ns: int) -> Job | None:
        """Remove and return one waiting job whose time is up, or None if there is none."""
        while self.next_ns <= now_ns:
            job = heappop(self._heap)[2]
            self.next_ns = self._heap[0][0] if self._heap else NEVER
            if self._still_waiting(job):
                return job
        return None

    def _still_waiting(self, job: Job) -> bool:
        """Whether the timeout still applies. It does not to a job that is queued for a retry."""
        return job.queue is self._owner and not job.retried_alone
