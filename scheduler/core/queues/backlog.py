"""All that waits for one generation, by priority, and within its limits of count and bytes.

A job's rank is twice its level of priority, and one more once it has been delayed.
"""

from collections.abc import Iterable

from shoal.config.model import ModelSpec
from shoal.config.scheduling import Batching, QueuePolicy
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.queues.batching import SingleQueue, queue_for
from shoal.scheduler.core.queues.dispatcher import QUEUE_FULL
from shoal.scheduler.core.queues.forecast import Forecast
from shoal.scheduler.core.queues.lanes import Lanes
from shoal.scheduler.core.requests.job import Job, JobQueue
from shoal.scheduler.core.requests.queue_space import QueueSpace, QueueUsage


class Backlog:
    def __init__(self, spec: ModelSpec, limits: Limits, space: QueueSpace, owner: JobQueue) -> None:
        self._batching = batching = spec.batching or Batching(())
        self.policies = [batching.policy, *batching.level_policies.values()]
        self.count = 0
        self.lanes = Lanes(spec)
        self.forecast: Forecast | None = None
        self.ranked = batching.levels > 0 or batching.policy.delays
        self.queue = queue_for(spec, self.ranked)
        self._suspects = SingleQueue()  # They go first, and alone.
        self._size_bytes = 0
        self._level_counts: dict[int, int] = {}  # Only for a model with priorities.
        self._spec = spec
        self._limits = limits
        self._space = space
        self._owner = owner
        space.allow(sum(policy.max_size for policy in self.policies))

    def place(self, job: Job) -> QueuePolicy:
        """Set the job's lane and rank, and return its level's policy."""
        batching = self._batching
        job.lane = self.lanes.of(job) if self.lanes.many else None
        if job.route_key is not None:
            job.lane = job.lane, job.route_key
        if not batching.levels:
            job.rank = 0
            return batching.policy
        level = batching.level_of(job.priority)
        job.rank = 2 * level
        return batching.level_policies.get(level, batching.policy)

    def refusal(self, job: Job, policy: QueuePolicy) -> str | None:
        """Why there is no room for the job, if there is none. An empty queue takes any size."""
        if policy.max_size:
            if self._count_at(job) >= policy.max_size:
                return f"{QUEUE_FULL} ({policy.max_size} requests)"
        elif self.count >= self._limits.queue_requests:
            return f"{QUEUE_FULL} ({self._limits.queue_requests} requests)"
        if self.count and self._size_bytes + job.infer.size_bytes > self._limits.queue_bytes:
            return f"{QUEUE_FULL} ({self._limits.queue_bytes} bytes)"
        return None

    def yielding_to(self, job: Job, policy: QueuePolicy) -> Job | None:
        """Levels share the server's limits, so the last of a lower one must make room."""
        level_is_full = 0 < policy.max_size <= self._count_at(job)
        if level_is_full or not self.queue.line:
            return None
        last = self.queue.last()
        return last if last.rank >> 1 > job.rank >> 1 else None

    def add(self, job: Job) -> None:
        job.queue = self._owner
        self.count += 1
        self._size_bytes += job.infer.size_bytes
        self._space.add(1, job.infer.size_bytes)
        if job.suspect:
            self._suspects.add(job)
            return
        self.queue.add(job)
        if self._batching.levels:
            self._level_counts[job.rank >> 1] = self._count_at(job) + 1
        if self.forecast is not None:
            self.forecast.add(job)

    def delay(self, job: Job) -> None:
        """Put it behind all of its level whose time is not up."""
        if self.forecast is not None:
            self.forecast.remove([job])
        self.queue.rerank(job, job.rank | 1)
        if self.forecast is not None:
            self.forecast.add(job)

    def choose(self, now_ns: int, singly: bool = False) -> list[Job]:
        if self._suspects.line:
            return self._suspects.first()
        return self.queue.first() if singly else self.queue.choose(now_ns)

    def stage(self, jobs: list[Job]) -> None:
        """They still count, but cannot be chosen or listed. Not for a queue with ranks."""
        self.queue.remove(jobs)

    def unstage(self, jobs: list[Job]) -> None:
        for job in reversed(jobs):
            self.queue.add_first(job)

    def remove(self, jobs: list[Job], staged: bool = False) -> None:
        """One job, or a batch."""
        size_bytes = 0
        for job in jobs:
            job.queue = None
            size_bytes += job.infer.size_bytes
        self.count -= len(jobs)
        self._size_bytes -= size_bytes
        self._space.remove(len(jobs), size_bytes)
        if jobs[0].suspect:
            self._suspects.remove(jobs)
            return
        if not staged:
            self.queue.remove(jobs)
        if self._batching.levels:
            self._uncount_levels(jobs)
        if self.forecast is not None:
            self.forecast.remove(jobs)

    def usage(self) -> QueueUsage | None:
        if not self.queue.line:
            return None
        return QueueUsage(self.count, self._size_bytes, self.queue.oldest().arrived_ns)

    def jobs(self) -> list[Job]:
        return [*self._suspects, *self.queue]

    def start_forecast(self, staged: Iterable[Job] = ()) -> Forecast:
        if self.forecast is None:
            self.forecast = Forecast(self._spec)
            for job in (*staged, *self.queue):
                self.forecast.add(job)
        return self.forecast

    def _count_at(self, job: Job) -> int:
        if self._batching.levels:
            return self._level_counts.get(job.rank >> 1, 0)
        return self.count - len(self._suspects.line)

    def _uncount_levels(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if remaining := self._level_counts.pop(job.rank >> 1) - 1:
                self._level_counts[job.rank >> 1] = remaining
