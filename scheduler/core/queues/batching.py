"""Which waiting requests form the next batch, and when."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Final

from shoal.config.model import ModelSpec
from shoal.scheduler.core.queues.lines import JobLine, RankedLine
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.timers import NEVER

_LOOKAHEAD: Final = 16  # How many ripe lanes are compared, so that more of them cost no more.


class SingleQueue:
    """Without `dynamic_batching`: one request at a time.

    A job's `rank` and `lane` must be set before it is added, and stay until it has left.
    """

    def __init__(self, ranked: bool = False) -> None:
        self._new_line: Callable[[], JobLine] = RankedLine if ranked else OrderedDict
        self.line: JobLine = self._new_line()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.line)

    def add(self, job: Job) -> None:
        self.line[job] = None

    def add_first(self, job: Job) -> None:
        self.add(job)
        _move_to_front(job, self.line)

    def remove(self, jobs: list[Job]) -> None:
        """They are of one lane."""
        for job in jobs:
            del self.line[job]

    def rerank(self, job: Job, rank: int) -> None:
        del self.line[job]
        job.rank = rank
        self.line[job] = None

    def choose(self, now_ns: int) -> list[Job]:
        """The batch that is due at this time, if there is one."""
        return self.first()

    def first(self) -> list[Job]:
        """The next request as a batch of its own, if there is one."""
        return [next(iter(self.line))] if self.line else []

    def oldest(self) -> Job:
        return next(iter(self.line))

    def last(self) -> Job:
        """The one that would run last."""
        return next(reversed(self.line))

    def due_ns(self) -> int:
        """When a batch will be due though nothing more arrives, given that none is now."""
        return NEVER

    def kept_apart(self, batch: list[Job]) -> int:
        """How many more requests it would have had room for, had their shapes allowed."""
        return 0


class _Lane:
    __slots__ = ("jobs", "rows")

    def __init__(self, jobs: JobLine) -> None:
        self.jobs = jobs
        self.rows = 0


class DynamicBatcher(SingleQueue):
    def __init__(self, spec: ModelSpec, ranked: bool = False) -> None:
        super().__init__(ranked)
        assert spec.batching is not None
        self._max_rows = spec.max_batch_size
        self._preferred = frozenset(spec.batching.preferred_rows)
        self._least_preferred = min(self._preferred)
        self._most_preferred = max(self._preferred)
        self._delay_ns = spec.batching.max_delay_ns
        self._ranked = ranked
        self._arrivals: JobLine = OrderedDict() if ranked else self.line
        self._lanes: dict[Hashable, _Lane] = {}
        # Those that may have rows enough to leave before their time.
        self._ripe: OrderedDict[_Lane, None] = OrderedDict()

    def add(self, job: Job) -> None:
        self.line[job] = None
        if self._ranked:
            self._arrivals[job] = None
        lane = self._lanes.get(job.lane)
        if lane is None:
            lane = self._lanes[job.lane] = _Lane(self._new_line())
        lane.jobs[job] = None
        lane.rows += job.infer.rows
        if lane.rows >= self._least_preferred:
            self._ripe[lane] = None

    def add_first(self, job: Job) -> None:
        super().add_first(job)
        _move_to_front(job, self._lanes[job.lane].jobs)

    def remove(self, jobs: list[Job]) -> None:
        lane = self._lanes[jobs[0].lane]
        for job in jobs:
            del self.line[job]
            del lane.jobs[job]
            if self._ranked:
                del self._arrivals[job]
            lane.rows -= job.infer.rows
        self._reconsider(lane)
        if not lane.jobs:
            del self._lanes[jobs[0].lane]

    def rerank(self, job: Job, rank: int) -> None:
        lane = self._lanes[job.lane]
        del lane.jobs[job]
        super().rerank(job, rank)
        lane.jobs[job] = None
        self._reconsider(lane)

    def choose(self, now_ns: int) -> list[Job]:
        if not self._lanes:
            return []
        first = self._lanes[next(iter(self.line)).lane]
        if now_ns >= self.due_ns():
            return self._batch_of(first, must_leave=True)
        while self._ripe:
            lane = first if first in self._ripe else min(islice(self._ripe, _LOOKAHEAD), key=_turn)
            if batch := self._batch_of(lane, must_leave=False):
                return batch
            del self._ripe[lane]
        return []

    def oldest(self) -> Job:
        return next(iter(self._arrivals))

    def due_ns(self) -> int:
        return next(iter(self._arrivals)).arrived_ns + self._delay_ns if self._lanes else NEVER

    def kept_apart(self, batch: list[Job]) -> int:
        if len(self._lanes) == 1:
            return 0
        room = self._max_rows - sum([job.infer.rows for job in batch])
        return min(room, len(self.line) - len(self._lanes[batch[0].lane].jobs))

    def _reconsider(self, lane: _Lane) -> None:
        if lane.rows >= self._least_preferred:
            self._ripe[lane] = None
        else:
            self._ripe.pop(lane, None)

    def _batch_of(self, lane: _Lane, must_leave: bool) -> list[Job]:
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


def _move_to_front(job: Job, line: JobLine) -> None:
    assert isinstance(line, OrderedDict), "a queue with ranks has no one front"
    line.move_to_end(job, last=False)


def _turn(lane: _Lane) -> tuple[int, int]:
    first = next(iter(lane.jobs))
    return first.rank, first.arrived_ns


def queue_for(spec: ModelSpec, ranked: bool = False) -> SingleQueue:
    if spec.batching and spec.max_batch_size:
        return DynamicBatcher(spec, ranked)
    return SingleQueue(ranked)
