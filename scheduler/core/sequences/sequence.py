"""One sequence, and the slots of one worker, which hold sequences and form its batches."""

from collections.abc import Iterator
from heapq import heappop, heappush

from msgspec import Struct, field

from shoal.config.model import ModelSpec
from shoal.ipc.messages.inference import TensorRef
from shoal.scheduler.core.queues.batching import SingleQueue, queue_for
from shoal.scheduler.core.queues.lanes import Lanes
from shoal.scheduler.core.queues.worker import SequenceWorker
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.sequences.flags import SequenceId, starts
from shoal.scheduler.core.sequences.state import shapes_of
from shoal.scheduler.core.timers import NEVER


class LinkedJobs:
    """Jobs in order, linked so that one in the middle can leave at no more cost than the first."""

    __slots__ = ("_next", "_previous", "starts")

    def __init__(self) -> None:
        self.starts = 0  # How many of them start the sequence.
        self._next: dict[Job | None, Job | None] = {None: None}  # A ring: None joins its ends.
        self._previous: dict[Job | None, Job | None] = {None: None}

    def __iter__(self) -> Iterator[Job]:
        job = None
        while job := self._next[job]:
            yield job

    @property
    def first(self) -> Job | None:
        return self._next[None]

    def insert(self, job: Job, before: Job | None) -> None:
        """Before None is last."""
        previous = self._previous[job] = self._previous[before]
        self._next[job] = before
        self._next[previous] = self._previous[before] = job
        self.starts += starts(job.infer)

    def remove(self, job: Job) -> Job | None:
        """Return the one that followed it."""
        previous, following = self._previous.pop(job), self._next.pop(job)
        self._next[previous], self._previous[following] = following, previous
        self.starts -= starts(job.infer)
        return following


class Sequence(Struct, eq=False):
    """All that goes by one id until it has nothing left to do. A restart continues in its slot."""

    id: SequenceId
    pinned: bool = False  # Whether its client named the version.
    open: bool = True  # Whether it takes a request that is not a start.
    superseded: bool = False  # Whether another generation has since started its id.
    jobs: LinkedJobs = field(default_factory=LinkedJobs)  # Waiting.
    offered: Job | None = None  # The first of those, or `current` again, while it is in a queue.
    current: Job | None = None  # Begun, and not yet out of the next one's way.
    in_batch: bool = False
    rescheduled: bool = False
    unanswered: int = 0  # How many have begun and are still to have their last response.
    seat: "InstanceSlots | None" = None
    slot: int = 0
    state: dict[str, TensorRef] = {}  # Held, by input name.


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


class InstanceSlots:
    """Each of its sequences has at most one request in its queues."""

    def __init__(self, worker: SequenceWorker, spec: ModelSpec) -> None:
        assert spec.sequences is not None
        self.worker = worker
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
        return len(self.sequences) < self._rules.slots and self.worker.working

    def limit_stay(self, until_ns: int, now_ns: int) -> None:
        self.until_ns = min(self.until_ns, until_ns)
        self.overdue = now_ns >= self.until_ns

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
        return self.worker.client_has_room(job)

    def _queue_of(self, job: Job) -> SingleQueue:
        return self._suspects if job.suspect and not job.begun else self._queue
