"""The sequences of one worker, and which of their requests form its next batch."""

from heapq import heappop, heappush
from typing import TYPE_CHECKING

from shoal.config.model import ModelSpec
from shoal.ipc.credit import WINDOW_BYTES
from shoal.scheduler.core.agenda import NEVER
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.queues.batching import SingleQueue, queue_for
from shoal.scheduler.core.queues.lanes import Lanes
from shoal.scheduler.core.sequences.sequence import Sequence
from shoal.scheduler.core.sequences.state import shapes_of

if TYPE_CHECKING:
    from shoal.scheduler.core.instance import Instance


class SlotQueue(SingleQueue):
    """The direct strategy: every ready slot of one lane, in order."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        assert spec.batching is not None
        self._least_ready = spec.batching.preferred_rows[0]
        self._delay_ns = spec.batching.max_delay_ns

    def choose(self, now_ns: int) -> list[Job]:
        if not self.line or (len(self.line) < self._least_ready and now_ns < self.due_ns()):
            return []
        lane = next(iter(self.line)).lane
        return sorted(
            (job for job in self.line if job.lane == lane), key=lambda job: job.infer.slot
        )

    def due_ns(self) -> int:
        return min((job.arrived_ns + self._delay_ns for job in self.line), default=NEVER)


class Seat:
    """Each of its sequences has at most one request in its queues."""

    def __init__(self, instance: "Instance", spec: ModelSpec) -> None:
        assert spec.sequences is not None
        self.instance = instance
        self.sequences: dict[Sequence, None] = {}
        self.until_ns = NEVER  # Once its worker has been replaced, when its sequences must end.
        self.overdue = False
        self._rules = spec.sequences
        self._batched = spec.max_batch_size > 0
        self._lanes = Lanes(spec)
        self._queue = SlotQueue(spec) if spec.sequences.direct else queue_for(spec)
        self._suspects = SingleQueue()
        self._unread: dict[Sequence, Job] = {}  # Rescheduled, and waiting for their readers.
        self._freed: list[int] = []  # A heap. The lowest slot goes first, to keep batches small.

    @property
    def has_room(self) -> bool:
        return len(self.sequences) < self._rules.slots and self.instance.working

    def add(self, sequence: Sequence) -> None:
        sequence.seat = self
        sequence.slot = heappop(self._freed) if self._freed else len(self.sequences)
        self.sequences[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.retract(sequence)
        sequence.seat = None
        del self.sequences[sequence]
        heappush(self._freed, sequence.slot)

    def offer(self, sequence: Sequence, job: Job) -> None:
        sequence.offered = job
        shapes = shapes_of(sequence.state, self._rules.states, self._batched)
        job.lane = self._lanes.of(job), shapes, job.route_key
        job.infer.slot = sequence.slot if self._rules.direct else -1
        if job.begun and not self._is_read(job):
            self._unread[sequence] = job
        else:
            self._queue_of(job).add(job)

    def retract(self, sequence: Sequence) -> None:
        job, sequence.offered = sequence.offered, None
        if job is not None and self._unread.pop(sequence, None) is None:
            self._queue_of(job).remove([job])

    def choose(self, now_ns: int, singly: bool) -> list[Job]:
        for sequence in [one for one, job in self._unread.items() if self._is_read(job)]:
            self._queue.add(self._unread.pop(sequence))
        if self._suspects.line:
            return self._suspects.first()
        return self._queue.first() if singly else self._queue.choose(now_ns)

    def due_ns(self) -> int:
        return self._queue.due_ns()

    def _is_read(self, job: Job) -> bool:
        return self.instance.streams.open[job.infer.ticket].unread_bytes < WINDOW_BYTES

    def _queue_of(self, job: Job) -> SingleQueue:
        return self._suspects if job.suspect and not job.begun else self._queue
