"""What waits in a model with sequences: requests yet to run, and sequences that have no slot."""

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
    """Keeps one generation's waiting requests within the limits on their number, size and time."""

    def __init__(self, owner: Dispatcher, limits: Limits, space: QueueSpace) -> None:
        self.sequence_of: dict[Job, Sequence] = {}  # Every waiting job, oldest first.
        # The sequences that wait for a slot, in the order that they will get one.
        self.awaiting_slot: OrderedDict[Sequence, None] = OrderedDict()
        # Those that began to wait since `take_newcomers` was last called.
        self._newcomers: dict[Sequence, None] = {}
        self._owner = owner
        self._limits = limits
        self._space = space
        self._timeouts = Timeouts(owner)
        self._size_bytes = 0

    @property
    def due_ns(self) -> int:
        return self._timeouts.next_ns

    def refusal(self, job: Job, sequence: Sequence | None) -> str | None:
        """Return why there is no room for this job, or None if there is.

        A sequence that has a slot may always queue one request. Otherwise the sequences that wait
        for slots could fill the queue, and make those that have slots expire as idle.
        """
        limits = self._limits
        if not self.sequence_of or (
            sequence and sequence.instance_slots and not sequence.jobs.first
        ):
            return None
        if len(self.sequence_of) >= limits.queue_requests:
            return f"{QUEUE_FULL} ({limits.queue_requests} requests)"
        if self._size_bytes + job.infer.size_bytes > limits.queue_bytes:
            return f"{QUEUE_FULL} ({limits.queue_bytes} bytes)"
        return None

    def add(self, sequence: Sequence, job: Job, before: Job | None = None) -> None:
        """Queue a job at the end of its sequence, or ahead of the job `before`."""
        sequence.jobs.insert(job, before)
        job.queue = self._owner
        self.sequence_of[job] = sequence
        self._size_bytes += job.infer.size_bytes
        self._space.add(1, job.infer.size_bytes)
        if sequence.instance_slots is None:
            self.start_timeouts([job])

    def remove(self, job: Job) -> Job | None:
        """Take a job out of the queue, and return the one that followed it in its sequence."""
        sequence = self.sequence_of.pop(job)
        if sequence.instance_slots and sequence.offered is job:
            sequence.instance_slots.retract(sequence)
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
        """The job to refuse first: if possible, the newest that is not next to run in a slot."""
        waiting = reversed(self.sequence_of.items())
        spare = (job for job, one in waiting if not (one.instance_slots and one.jobs.first is job))
        return next(spare, None) or next(reversed(self.sequence_of))

    def start_timeouts(self, jobs: Iterable[Job]) -> None:
        """Start the timeouts of jobs whose sequence has no slot. Only that wait is limited."""
        for job in jobs:
            if (time_ns := min(job.timeout_ns, job.deadline_ns)) < NEVER:
                self._timeouts.add(job, time_ns)

    def expired(self, now_ns: int) -> Job | None:
        """Return a job that has waited too long for a slot, if there is one."""
        while job := self._timeouts.take(now_ns):
            if self.sequence_of[job].instance_slots is not None:
                continue
            if job.timeout_ns <= now_ns or self._owner.has_working_worker:
                return job
            # The job waits for a worker to start, and not behind a backlog, so the latency target
            # does not apply. Only the client's own timeout does.
            job.deadline_ns = NEVER
            self.start_timeouts([job])
        return None

    def await_slot(self, sequence: Sequence) -> None:
        if sequence not in self.awaiting_slot:
            self.awaiting_slot[sequence] = self._newcomers[sequence] = None

    def stop_awaiting_slot(self, sequence: Sequence) -> None:
        self.awaiting_slot.pop(sequence, None)
        self._newcomers.pop(sequence, None)

    def take_newcomers(self) -> Iterable[Sequence]:
        """Return the sequences that began to wait for a slot since this was last called."""
        newcomers, self._newcomers = self._newcomers, {}
        return newcomers
