"""The waiting room: requests that have yet to run, and sequences that have no slot."""

from collections import OrderedDict
from collections.abc import Iterable

from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.queues.dispatcher import QUEUE_FULL, Dispatcher
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.queue_space import QueueSpace, QueueUsage
from shoal.scheduler.core.requests.timeouts import Timeouts
from shoal.scheduler.core.sequences.sequence import Sequence
from shoal.scheduler.core.timers import NEVER


class SequenceBacklog:
    def __init__(self, owner: Dispatcher, limits: Limits, space: QueueSpace) -> None:
        self.sequence_of: dict[Job, Sequence] = {}
        self.line: OrderedDict[Sequence, None] = OrderedDict()  # For a slot.
        self._newcomers: dict[Sequence, None] = {}  # Of those.
        self._owner = owner
        self._limits = limits
        self._space = space
        self._timeouts = Timeouts(owner)
        self._size_bytes = 0

    @property
    def due_ns(self) -> int:
        return self._timeouts.next_ns

    def refusal(self, job: Job, sequence: Sequence | None) -> str | None:
        """A crowd that waits for slots must not make those who have them expire."""
        limits = self._limits
        if not self.sequence_of or (sequence and sequence.seat and not sequence.jobs.first):
            return None
        if len(self.sequence_of) >= limits.queue_requests:
            return f"{QUEUE_FULL} ({limits.queue_requests} requests)"
        if self._size_bytes + job.infer.size_bytes > limits.queue_bytes:
            return f"{QUEUE_FULL} ({limits.queue_bytes} bytes)"
        return None

    def add(self, sequence: Sequence, job: Job, before: Job | None = None) -> None:
        sequence.jobs.insert(job, before)
        job.queue = self._owner
        self.sequence_of[job] = sequence
        self._size_bytes += job.infer.size_bytes
        self._space.add(1, job.infer.size_bytes)
        if sequence.seat is None:
            self.keep_time([job])

    def remove(self, job: Job) -> Job | None:
        """Return the next of its sequence."""
        sequence = self.sequence_of.pop(job)
        if sequence.seat and sequence.offered is job:
            sequence.seat.retract(sequence)
        job.queue = None
        self._size_bytes -= job.infer.size_bytes
        self._space.remove(1, job.infer.size_bytes)
        return sequence.jobs.remove(job)

    def usage(self) -> QueueUsage | None:
        if not self.sequence_of:
            return None
        oldest = next(iter(self.sequence_of))
        return QueueUsage(len(self.sequence_of), self._size_bytes, oldest.arrived_ns)

    def newest(self) -> Job:
        """For choice, not the only request of a sequence that has a slot."""
        waiting = reversed(self.sequence_of.items())
        spare = (job for job, one in waiting if not (one.seat and one.jobs.first is job))
        return next(spare, None) or next(reversed(self.sequence_of))

    def keep_time(self, jobs: Iterable[Job]) -> None:
        """For jobs whose sequence has no slot. Only that wait is limited."""
        for job in jobs:
            if (time_ns := min(job.timeout_ns, job.deadline_ns)) < NEVER:
                self._timeouts.add(job, time_ns)

    def expired(self, now_ns: int) -> Job | None:
        while job := self._timeouts.take(now_ns):
            if self.sequence_of[job].seat is not None:
                continue
            if job.timeout_ns <= now_ns or self._owner.has_working_worker:
                return job
            job.deadline_ns = NEVER  # It waits for a worker to start, and not for others.
            self.keep_time([job])
        return None

    def join_line(self, sequence: Sequence) -> None:
        if sequence not in self.line:
            self.line[sequence] = self._newcomers[sequence] = None

    def leave_line(self, sequence: Sequence) -> None:
        self.line.pop(sequence, None)
        self._newcomers.pop(sequence, None)

    def take_newcomers(self) -> Iterable[Sequence]:
        """Those that have joined the line since this was last called."""
        newcomers, self._newcomers = self._newcomers, {}
        return newcomers
