"""Which requests cannot meet their deadlines, going by the work ahead of them.

The work is kept as running totals, so that a long queue costs no more to judge than a short one.
"""

from collections.abc import Hashable, Iterable
from heapq import heapreplace
from itertools import islice
from typing import Final

from shoal.config.model import ModelSpec
from shoal.scheduler.core.queues.run_times import RunTimes, grade
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER

# A tenth of a request's time, up to this much, is kept for its way through the frontend and for
# error. Half of that may be gone by the time its batch leaves.
_MAX_RESERVE_NS: Final = 10 * MILLISECOND_NS
# After this many refusals the overload is a lasting one, until the queue is next empty. A longer
# queue then serves no more requests, and only makes some late, so half of the time is kept,
# provided that each instance still has this many batches waiting.
_LASTING_REFUSALS: Final = 64
_AMPLE_BATCHES: Final = 3
_REHEARSED_JOBS: Final = 32  # How far from the front a job is judged by more than averages.


class _WaitingWork:
    """The waiting jobs that can share batches, taken as full batches and a last one."""

    __slots__ = (
        "batches",
        "full_rows",
        "last_ns",
        "last_start_ns",
        "rows",
        "size_bytes",
        "work_ns",
    )

    def __init__(self, full_rows: int) -> None:
        self.full_rows = full_rows
        self.rows = self.size_bytes = self.batches = self.work_ns = self.last_ns = 0
        self.last_start_ns = NEVER  # As foreseen for the job that opened the last batch.


class Forecast:
    def __init__(self, spec: ModelSpec) -> None:
        batching = spec.batching if spec.max_batch_size else None
        self._full_rows = batching.preferred_rows[-1] if batching else 0
        self._run_times = RunTimes()
        self._piles: dict[Hashable, _WaitingWork] = {}
        self._rows_by_rank: dict[int, int] = {}
        self._rows = self._batches = self._work_ns = 0
        self._ends_ns: dict[Job, int] = {}  # Of the running batches, by their first jobs.
        self._cold: set[Job] = set()  # Those of them that are a worker's first.
        # Once it has admitted a job that turned out late, it expects batches to grow as large as
        # the last did. Not before: after a single burst, they do not.
        self._expected_rows = 0
        self._refusals = 0

    @property
    def fills_a_batch(self) -> bool:
        return self._rows > self._full_rows

    def add(self, job: Job) -> None:
        self._count([job], 1)

    def remove(self, jobs: list[Job]) -> None:
        """One job, or a batch."""
        self._count(jobs, -1)

    def began(self, batch: list[Job], now_ns: int, cold: bool = False) -> None:
        """A worker's first batch is `cold`. It may be many times slower, and teaches nothing."""
        if cold:
            self._cold.add(batch[0])
        rows, row_bytes = _kind(batch)
        self._ends_ns[batch[0]] = now_ns + self._run_times.predict_ns(rows, row_bytes)
        if self._expected_rows:
            self._expected_rows = rows if self._rows else 0
        if not self._rows:
            self._refusals = 0

    def misjudged(self) -> None:
        self._expected_rows = 1

    def ended(self, batch: list[Job], duration_ns: int | None) -> None:
        """A batch that failed has no duration, and teaches nothing."""
        self._ends_ns.pop(batch[0], None)
        if batch[0] in self._cold:
            self._cold.remove(batch[0])
        elif duration_ns is not None:
            self._run_times.learn(*_kind(batch), duration_ns)

    def shortfall_ns(self, job: Job, line: Iterable[Job], now_ns: int) -> int:
        """By how much the job that was added last would miss its deadline, if that is above 0."""
        if not self._ends_ns:
            return 0
        pile = self._piles[self._key(job)]
        batches = self._batches - 1
        each_ns = (self._work_ns - pile.last_ns) // (batches or 1)
        if len(self._rows_by_rank) > 1:
            ahead = sum([rows for rank, rows in self._rows_by_rank.items() if rank <= job.rank])
            batches = self._batches * (ahead - job.infer.rows) // self._rows
        ends_ns = sorted([max(end_ns, now_ns) for end_ns in self._ends_ns.values()])
        start_ns = _start_ns(ends_ns, batches, each_ns)
        if len(self._rows_by_rank) == 1:  # Its batch keeps the place of the job that opened it.
            start_ns = pile.last_start_ns = max(min(start_ns, pile.last_start_ns), now_ns)
        own_ns = pile.last_ns
        if self._expected_rows and self._full_rows:
            row_bytes = pile.size_bytes // pile.rows
            own_ns = max(own_ns, self._run_times.predict_ns(self._expected_rows, row_bytes))
        reserve_ns = _reserve_ns(job)
        if self._refusals >= _LASTING_REFUSALS and batches >= _AMPLE_BATCHES * len(ends_ns):
            reserve_ns = max(reserve_ns, (job.deadline_ns - job.arrived_ns) // 2)
        latest_ns = job.deadline_ns - own_ns - reserve_ns
        if start_ns > latest_ns and (len(self._piles) > 1 or len(self._rows_by_rank) > 1):
            front = list(islice(line, _REHEARSED_JOBS))
            if job in front:
                start_ns = min(start_ns, self._rehearse(job, front, ends_ns))
        self._refusals += start_ns > latest_ns
        return start_ns - latest_ns

    def has_time(self, batch: list[Job], now_ns: int) -> bool:
        """Whether it would be in time after the running ones, even if it took twice as long."""
        end_ns = max([now_ns, *self._ends_ns.values()])
        end_ns += 2 * self._run_times.predict_ns(*_kind(batch))
        return all(job.deadline_ns >= end_ns + _reserve_ns(job) for job in batch)

    def late(self, batch: list[Job], now_ns: int) -> list[Job]:
        """Those that would miss their deadlines if the batch left now, the latest first."""
        end_ns = now_ns + self._run_times.predict_ns(*_kind(batch))
        soon = [job for job in batch if job.deadline_ns < end_ns + _MAX_RESERVE_NS]
        late = [job for job in soon if job.deadline_ns < end_ns + _reserve_ns(job) // 2]
        return sorted(late, key=lambda job: job.deadline_ns)

    def _rehearse(self, job: Job, front: list[Job], ends_ns: list[int]) -> int:
        """When the job would start, going batch by batch. Those ahead may be unlike the average."""
        batches: list[list[Job]] = []
        filling: dict[Hashable, tuple[list[Job], int]] = {}  # By lane, each with its room.
        for one in front:
            batch, room = filling.get(one.lane, ([], 0))
            if one.infer.rows > room:
                batch, room = [], self._full_rows
                batches.append(batch)
            batch.append(one)
            filling[one.lane] = batch, room - one.infer.rows
        for batch in batches:
            if job in batch:
                break
            heapreplace(ends_ns, ends_ns[0] + self._run_times.predict_ns(*_kind(batch)))
        return ends_ns[0]

    def _key(self, job: Job) -> Hashable:
        return job.lane if self._full_rows else (job.infer.rows, grade(_kind([job])[1]))

    def _count(self, jobs: list[Job], sign: int) -> None:
        key, by_rank = self._key(jobs[0]), self._rows_by_rank
        pile = self._piles.get(key)
        if pile is None:
            pile = self._piles[key] = _WaitingWork(self._full_rows or jobs[0].infer.rows)
        for job in jobs:
            rows = sign * job.infer.rows
            self._rows += rows
            pile.rows += rows
            if remaining := by_rank.pop(job.rank, 0) + rows:
                by_rank[job.rank] = remaining
        pile.size_bytes += sign * _size_bytes(jobs)
        self._reckon(pile)
        if not pile.rows:
            del self._piles[key]

    def _reckon(self, pile: _WaitingWork) -> None:
        batches = work_ns = 0
        if pile.rows:
            row_bytes, predict_ns = pile.size_bytes // pile.rows, self._run_times.predict_ns
            full, rest = divmod(pile.rows - 1, pile.full_rows)
            batches = full + 1
            work_ns = pile.last_ns = predict_ns(rest + 1, row_bytes)
            if full:
                work_ns += full * predict_ns(pile.full_rows, row_bytes)
        if batches != pile.batches:
            pile.last_start_ns = NEVER
        self._batches += batches - pile.batches
        self._work_ns += work_ns - pile.work_ns
        pile.batches, pile.work_ns = batches, work_ns


def _start_ns(ends_ns: list[int], batches: int, each_ns: int) -> int:
    """When an instance is free after so many more batches. `ends_ns` is in ascending order."""
    if not each_ns:
        return ends_ns[0]
    # Time goes in rounds of `each_ns`. An instance takes a batch in each, from when it is free.
    rounds = [(end_ns - ends_ns[0]) // each_ns for end_ns in ends_ns]
    free = 1
    while free < len(rounds) and (before := free * (rounds[free] - rounds[free - 1])) <= batches:
        batches -= before
        free += 1
    turns, place = divmod(batches, free)
    offsets_ns = sorted([(end_ns - ends_ns[0]) % each_ns for end_ns in ends_ns[:free]])
    return ends_ns[0] + (rounds[free - 1] + turns) * each_ns + offsets_ns[place]


def _kind(batch: list[Job]) -> tuple[int, int]:
    """Its rows, and the bytes in each."""
    rows = sum([job.infer.rows for job in batch])
    return rows, _size_bytes(batch) // rows


def _size_bytes(jobs: Iterable[Job]) -> int:
    return sum([tensor.size_bytes for job in jobs for tensor in job.infer.inputs])


def _reserve_ns(job: Job) -> int:
    return max(min((job.deadline_ns - job.arrived_ns) // 10, _MAX_RESERVE_NS), 0)
