"""Which waiting requests form the next batch, and when.

Requests can share a batch only if their inputs have the same names and shapes, so each such
kind waits in a *lane* of its own and mixed lengths do not break up each other's batches.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator

from shoal.config.model import ANY_SIZE, ModelSpec
from shoal.scheduler.core.agenda import NEVER
from shoal.scheduler.core.job import Job


class _Lane:
    __slots__ = ("jobs", "rows")

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, None] = OrderedDict()
        self.rows = 0


class SingleQueue:
    """Without `dynamic_batching`: one request at a time, in order of arrival."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[Job, None] = OrderedDict()

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def add(self, job: Job) -> None:
        self._jobs[job] = None

    def remove(self, job: Job) -> None:
        del self._jobs[job]

    def take(self, now_ns: int) -> list[Job]:
        """Remove and return the batch that is due at this time, if there is one."""
        return [self._jobs.popitem(last=False)[0]] if self._jobs else []

    def due_ns(self) -> int:
        """When a batch will be due though nothing more arrives, given that none is now."""
        return NEVER


class DynamicBatcher(SingleQueue):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        assert spec.batching is not None
        self._max_rows = spec.max_batch_size
        self._preferred = frozenset(spec.batching.preferred_rows)
        self._least_preferred = min(self._preferred)
        self._most_preferred = max(self._preferred)
        self._delay_ns = spec.batching.max_delay_ns
        self._ragged = _ragged_inputs(spec)
        self._one_lane = not any(
            tensor.optional or (ANY_SIZE in tensor.dims and not tensor.ragged)
            for tensor in spec.inputs
        )
        self._lanes: dict[Hashable, _Lane] = {}
        self._ripe: dict[_Lane, None] = {}  # Those with rows enough to leave before their time.

    def add(self, job: Job) -> None:
        self._jobs[job] = None
        key = job.lane = None if self._one_lane else _lane_key(job, self._ragged)
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = _Lane()
        lane.jobs[job] = None
        lane.rows += job.infer.rows
        if lane.rows >= self._least_preferred:
            self._ripe[lane] = None

    def remove(self, job: Job) -> None:
        self._remove(self._lanes[job.lane], [job])

    def take(self, now_ns: int) -> list[Job]:
        if not self._jobs:
            return []
        oldest = next(iter(self._jobs))
        if now_ns - oldest.arrived_ns >= self._delay_ns:
            lanes, must_leave = [self._lanes[oldest.lane]], True
        else:
            lanes, must_leave = sorted(self._ripe, key=_arrival), False
        for lane in lanes:
            if batch := self._choose(lane, must_leave):
                self._remove(lane, batch)
                return batch
        return []

    def due_ns(self) -> int:
        return next(iter(self._jobs)).arrived_ns + self._delay_ns if self._jobs else NEVER

    def _choose(self, lane: _Lane, must_leave: bool) -> list[Job]:
        if must_leave and lane.rows <= self._least_preferred:
            return list(lane.jobs)
        fitting: list[Job] = []
        rows = 0
        preferred = 0  # How many jobs make the largest preferred size.
        within = 0  # How many stay within the largest that could be preferred.
        for job in lane.jobs:
            rows += job.infer.rows
            if rows > self._max_rows:
                break
            fitting.append(job)
            if rows <= self._most_preferred:
                within = len(fitting)
                if rows in self._preferred:
                    preferred = within
        if must_leave and self._delay_ns:  # Time has run out: preference no longer counts.
            return fitting
        if preferred:
            return fitting[:preferred]
        if rows > self._most_preferred:  # Waiting cannot bring a preferred size.
            return fitting[: within or 1]
        return fitting if must_leave else []

    def _remove(self, lane: _Lane, jobs: list[Job]) -> None:
        for job in jobs:
            del self._jobs[job], lane.jobs[job]
            lane.rows -= job.infer.rows
        if lane.rows < self._least_preferred:
            self._ripe.pop(lane, None)
        if not lane.jobs:
            del self._lanes[jobs[0].lane]


def first_batch(jobs: Iterable[Job], spec: ModelSpec) -> list[Job]:
    """The first of these jobs, and those that can run with it."""
    room = spec.max_batch_size if spec.batching else 0
    ragged = _ragged_inputs(spec)
    batch: list[Job] = []
    lane: Hashable = None
    for job in jobs:
        key = _lane_key(job, ragged)
        if not batch or (key == lane and job.infer.rows <= room):
            batch.append(job)
            lane, room = key, room - job.infer.rows
        if room <= 0:
            break
    return batch


def _ragged_inputs(spec: ModelSpec) -> frozenset[str]:
    return frozenset(tensor.name for tensor in spec.inputs if tensor.ragged)


def _lane_key(job: Job, ragged: frozenset[str]) -> Hashable:
    return frozenset(
        (tensor.name, None if tensor.name in ragged else tensor.shape[1:])
        for tensor in job.infer.inputs
    )


def _arrival(lane: _Lane) -> int:
    return next(iter(lane.jobs)).arrived_ns


def queue_for(spec: ModelSpec) -> SingleQueue:
    return DynamicBatcher(spec) if spec.batching and spec.max_batch_size else SingleQueue()
