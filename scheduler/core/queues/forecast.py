"""Predicts which requests would miss their deadlines, so that they can be refused early.

An overloaded model that runs every request answers them all late. It serves more of them in time if
it refuses, on arrival, those that it could not finish. The dispatcher asks three questions:

- `shortfall_ns`, when a job arrives: how late would it be, given the work ahead of it?
- `late_jobs`, when a batch is about to leave: which of its jobs would be late after all?
- `has_time`, before a batch is sent ahead: is it safe to commit these jobs to a busy worker?

A job's predicted end is the time at which a worker will be free for it, plus the duration of its
own batch. `RunTimes` predicts the duration of each batch. The waiting work is kept as running
totals, so a long queue costs no more to judge than a short one.

The forecast never asks the batching policy. It assumes that jobs run by rank and then in order of
arrival, in batches of the largest preferred size.
"""

from collections.abc import Hashable, Iterable
from heapq import heapreplace
from itertools import islice
from typing import Final

from shoal.config.model import ModelSpec
from shoal.scheduler.core.queues.run_times import RunTimes, round_size
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER

# A job should finish before its deadline by a *reserve*: a tenth of its time, up to this much. That
# covers the reply's way through the frontend, and errors of prediction. A new job needs the whole
# reserve, and a job whose batch is about to leave needs half.
_MAX_RESERVE_NS: Final = 10 * MILLISECOND_NS
# After this many refusals, an overload counts as lasting until the queue is next empty. A longer
# queue then serves no more requests, and only makes some late. So the reserve grows to half of each
# job's time, which keeps the queue shorter.
_LASTING_REFUSALS: Final = 64
# The larger reserve applies only while this many batches wait for each worker, so that none idles.
_MIN_WAITING_BATCHES: Final = 3
# A job that is this near the front is not refused on averages alone: see `_simulate_start_ns`.
_MAX_SIMULATED_JOBS: Final = 32


class _WaitingWork:
    """Totals for one group of similar waiting jobs, counted as full batches and one last batch."""

    __slots__ = (
        "batches",
        "full_rows",
        "last_batch_ns",
        "last_start_ns",
        "rows",
        "size_bytes",
        "work_ns",
    )

    def __init__(self, full_rows: int) -> None:
        self.full_rows = full_rows  # The rows of a full batch.
        self.rows = 0
        self.size_bytes = 0
        self.batches = 0
        self.work_ns = 0  # The predicted duration of all the batches together.
        self.last_batch_ns = 0  # The predicted duration of the last batch, which may not be full.
        self.last_start_ns = NEVER  # The earliest start that has been predicted for the last batch.


class Forecast:
    """Knows what waits and what runs for one generation, and predicts when each job would end.

    The `Backlog` reports each job that comes or goes, and the dispatcher each batch that starts or
    ends.
    """

    def __init__(self, spec: ModelSpec) -> None:
        batching = spec.batching if spec.max_batch_size else None
        # The rows of a full batch, or 0 if the model runs one request at a time.
        self._full_rows = batching.preferred_rows[-1] if batching else 0
        self._run_times = RunTimes()
        self._groups: dict[Hashable, _WaitingWork] = {}  # By `_group_key`.
        self._rows_by_rank: dict[int, int] = {}
        self._rows = self._batches = self._work_ns = 0  # Totals over all the groups.
        # When each running batch is predicted to end. A batch is known by its first job.
        self._ends_ns: dict[Job, int] = {}
        self._cold: set[Job] = set()  # The running batches that are their workers' first.
        # Normally 0, and a job's batch is assumed to stay the size that it is when the job arrives.
        # After a single burst of requests that is right. But once an admitted job has turned out
        # late, batches are expected to grow to the size of the latest, which is kept here until the
        # queue is empty.
        self._expected_rows = 0
        self._refusals = 0  # How many jobs were found too late since the queue was last empty.

    @property
    def exceeds_one_batch(self) -> bool:
        """Whether more rows are waiting than one batch can take."""
        return self._rows > self._full_rows

    def add(self, job: Job) -> None:
        self._add_to_totals([job], 1)

    def remove(self, jobs: list[Job]) -> None:
        """Stop counting one job, or the jobs of one batch."""
        self._add_to_totals(jobs, -1)

    def batch_started(self, batch: list[Job], now_ns: int, cold: bool = False) -> None:
        """Note that a batch is running. `cold` says that it is its worker's first.

        A first batch may be many times slower than the rest, so its duration is not learned.
        """
        if cold:
            self._cold.add(batch[0])
        rows, row_bytes = _dimensions(batch)
        self._ends_ns[batch[0]] = now_ns + self._run_times.predict_ns(rows, row_bytes)
        if self._expected_rows:
            self._expected_rows = rows if self._rows else 0
        if not self._rows:
            self._refusals = 0

    def note_late_job(self) -> None:
        """A job that was admitted has turned out late. Expect batches to grow from now on."""
        self._expected_rows = 1  # Any value but 0 will do. `batch_started` sets the real size.

    def batch_ended(self, batch: list[Job], duration_ns: int | None) -> None:
        """Learn how long a batch took. `duration_ns` is None if it failed."""
        self._ends_ns.pop(batch[0], None)
        if batch[0] in self._cold:
            self._cold.remove(batch[0])
        elif duration_ns is not None:
            self._run_times.learn(*_dimensions(batch), duration_ns)

    def shortfall_ns(self, job: Job, line: Iterable[Job], now_ns: int) -> int:
        """Return by how much the job would be late. 0 or less means that it would be in time.

        The job must be the one that was added last. `line` has all the waiting jobs, in their
        order. A result above 0 is counted as a refusal.
        """
        if not self._ends_ns:  # No batch is running, so there is nothing to predict from.
            return 0
        group = self._groups[self._group_key(job)]
        has_ranks = len(self._rows_by_rank) > 1

        # The job is in the last batch of its group, and all other batches are ahead of it. With
        # priorities, only a share of them is: that of the rows with the same or a lower rank.
        batches_ahead = self._batches - 1
        mean_batch_ns = (self._work_ns - group.last_batch_ns) // (batches_ahead or 1)
        if has_ranks:
            ahead = sum([rows for rank, rows in self._rows_by_rank.items() if rank <= job.rank])
            batches_ahead = self._batches * (ahead - job.infer.rows) // self._rows

        # When would its batch start? If it joins one that an earlier job began, that batch keeps
        # its place, even though other groups have added batches since.
        ends_ns = sorted([max(end_ns, now_ns) for end_ns in self._ends_ns.values()])
        start_ns = _next_start_ns(ends_ns, batches_ahead, mean_batch_ns)
        if not has_ranks:
            start_ns = group.last_start_ns = max(min(start_ns, group.last_start_ns), now_ns)

        # When must its batch start, to end before the deadline with the reserve to spare?
        own_batch_ns = group.last_batch_ns
        if self._expected_rows and self._full_rows:
            grown_ns = self._run_times.predict_ns(
                self._expected_rows, group.size_bytes // group.rows
            )
            own_batch_ns = max(own_batch_ns, grown_ns)
        reserve_ns = _reserve_ns(job)
        if self._refusals >= _LASTING_REFUSALS and batches_ahead >= _MIN_WAITING_BATCHES * len(
            ends_ns
        ):
            reserve_ns = max(reserve_ns, (job.deadline_ns - job.arrived_ns) // 2)
        latest_start_ns = job.deadline_ns - own_batch_ns - reserve_ns

        # In a mixed queue, the batches ahead may be quicker than the mean. Check before refusing.
        if start_ns > latest_start_ns and (has_ranks or len(self._groups) > 1):
            front = list(islice(line, _MAX_SIMULATED_JOBS))
            if job in front:
                start_ns = min(start_ns, self._simulate_start_ns(job, front, ends_ns))
        self._refusals += start_ns > latest_start_ns
        return start_ns - latest_start_ns

    def has_time(self, batch: list[Job], now_ns: int) -> bool:
        """Whether the batch would be in time after all running ones, even at half its speed."""
        end_ns = max([now_ns, *self._ends_ns.values()])
        end_ns += 2 * self._run_times.predict_ns(*_dimensions(batch))
        return all(job.deadline_ns >= end_ns + _reserve_ns(job) for job in batch)

    def late_jobs(self, batch: list[Job], now_ns: int) -> list[Job]:
        """The jobs that would miss their deadlines if the batch left now, the earliest first."""
        end_ns = now_ns + self._run_times.predict_ns(*_dimensions(batch))
        # This first, cheaper test spares most jobs the calculation of their reserve.
        soon = [job for job in batch if job.deadline_ns < end_ns + _MAX_RESERVE_NS]
        late = [job for job in soon if job.deadline_ns < end_ns + _reserve_ns(job) // 2]
        return sorted(late, key=lambda job: job.deadline_ns)

    def _simulate_start_ns(self, job: Job, front: list[Job], ends_ns: list[int]) -> int:
        """Predict when `job` would start, by batching the jobs in `front` and timing each batch.

        `ends_ns` is a heap of the times at which the workers become free. It is changed.
        """
        batches: list[list[Job]] = []
        # For each lane, the batch that is being filled and how many more rows it can take.
        filling: dict[Hashable, tuple[list[Job], int]] = {}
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
            heapreplace(ends_ns, ends_ns[0] + self._run_times.predict_ns(*_dimensions(batch)))
        return ends_ns[0]

    def _group_key(self, job: Job) -> Hashable:
        """Jobs are grouped by lane. If they run singly, they are grouped by their size instead."""
        return job.lane if self._full_rows else (job.infer.rows, round_size(_dimensions([job])[1]))

    def _add_to_totals(self, jobs: list[Job], sign: int) -> None:
        """Add jobs of one group to the totals if `sign` is 1, or subtract them if it is -1."""
        key, by_rank = self._group_key(jobs[0]), self._rows_by_rank
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _WaitingWork(self._full_rows or jobs[0].infer.rows)
        for job in jobs:
            rows = sign * job.infer.rows
            self._rows += rows
            group.rows += rows
            if remaining := by_rank.pop(job.rank, 0) + rows:
                by_rank[job.rank] = remaining
        group.size_bytes += sign * _size_bytes(jobs)
        self._update_totals(group)
        if not group.rows:
            del self._groups[key]

    def _update_totals(self, group: _WaitingWork) -> None:
        """Work out a group's batches and their durations afresh, after its rows have changed."""
        batches = work_ns = 0
        if group.rows:
            row_bytes, predict_ns = group.size_bytes // group.rows, self._run_times.predict_ns
            # The last batch has `rest + 1` rows: at least one, and at most a full batch.
            full, rest = divmod(group.rows - 1, group.full_rows)
            batches = full + 1
            work_ns = group.last_batch_ns = predict_ns(rest + 1, row_bytes)
            if full:
                work_ns += full * predict_ns(group.full_rows, row_bytes)
        if batches != group.batches:
            group.last_start_ns = NEVER
        self._batches += batches - group.batches
        self._work_ns += work_ns - group.work_ns
        group.batches, group.work_ns = batches, work_ns


def _next_start_ns(ends_ns: list[int], batches: int, batch_ns: int) -> int:
    """Return when a worker will be free, once `batches` more, of `batch_ns` each, have started.

    `ends_ns` has the time at which each worker ends its running batch, in ascending order. The
    result is that of giving each batch in turn to the first free worker. It is calculated without a
    loop over the batches, of which there may be thousands.
    """
    if not batch_ns:
        return ends_ns[0]
    # Divide time into rounds of `batch_ns`, from when the first worker is free. Each worker joins
    # in some round, and from then on starts one batch in every round, always at the same offset.
    first_rounds = [(end_ns - ends_ns[0]) // batch_ns for end_ns in ends_ns]
    workers = 1  # How many have joined.
    while workers < len(first_rounds):
        started_before_next_joins = workers * (first_rounds[workers] - first_rounds[workers - 1])
        if started_before_next_joins > batches:
            break
        batches -= started_before_next_joins
        workers += 1
    # The workers that have joined share the remaining batches, in the order of their offsets.
    more_rounds, position = divmod(batches, workers)
    offsets_ns = sorted([(end_ns - ends_ns[0]) % batch_ns for end_ns in ends_ns[:workers]])
    return ends_ns[0] + (first_rounds[workers - 1] + more_rounds) * batch_ns + offsets_ns[position]


def _dimensions(batch: list[Job]) -> tuple[int, int]:
    """The batch's rows and the bytes of input in each, from which its duration is predicted."""
    rows = sum([job.infer.rows for job in batch])
    return rows, _size_bytes(batch) // rows


def _size_bytes(jobs: Iterable[Job]) -> int:
    return sum([tensor.size_bytes for job in jobs for tensor in job.infer.inputs])


def _reserve_ns(job: Job) -> int:
    return max(min((job.deadline_ns - job.arrived_ns) // 10, _MAX_RESERVE_NS), 0)
