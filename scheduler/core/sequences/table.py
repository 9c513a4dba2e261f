"""The life of one generation's sequences: which has a slot, what it runs next, and when it ends.

A sequence waits for a slot, offers its requests there one at a time, and leaves when it is closed
and has none left. If one of them cannot run, none that follows it does: the sequence is *cut*, and
its client is told why. Events only mark a sequence; `_settle` then moves it on.
"""

from collections import OrderedDict
from collections.abc import Callable

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.queues.dispatcher import Dispatcher
from shoal.scheduler.core.queues.worker import SequenceWorker, Worker
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.queue_space import QueueSpace
from shoal.scheduler.core.sequences.backlog import SequenceBacklog
from shoal.scheduler.core.sequences.flags import SequenceId, ends, id_of, starts
from shoal.scheduler.core.sequences.router import SequenceRouter
from shoal.scheduler.core.sequences.sequence import InstanceSlots, Sequence
from shoal.scheduler.core.sequences.state import StateBudget
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, Timers


class SequenceTable:
    def __init__(
        self,
        owner: Dispatcher,
        router: SequenceRouter,
        end: Callable[[Job, Failure, FailureCause], None],
        limits: Limits,
        timers: Timers,
        queue_space: QueueSpace,
        states: StateBudget,
    ) -> None:
        """`end` answers a job that will not run, and releases its inputs."""
        assert owner.spec.sequences is not None
        self.by_id: dict[SequenceId, Sequence] = {}  # Not those of an iterative model.
        self.seats: dict[Worker, InstanceSlots] = {}
        self.waiting = SequenceBacklog(owner, limits, queue_space)
        self._replaced = False  # Whether a newer generation has taken over.
        self._server_stopping = False
        self._model_unloaded = False
        self._owner = owner
        self._rules = owner.spec.sequences
        self._router = router
        self._timers = timers
        self._states = states
        self._end = end
        self._quiet: OrderedDict[Sequence, int] = OrderedDict()  # Each, with when it expires.
        self._marked: dict[Sequence, None] = {}

    @property
    def due_ns(self) -> int:
        due_ns = min(self.waiting.due_ns, next(iter(self._quiet.values()), NEVER))
        return min([due_ns, *(seat.until_ns for seat in self.seats.values() if not seat.overdue)])

    def add_worker(self, worker: SequenceWorker) -> None:
        self.seats[worker] = InstanceSlots(worker, self._owner.spec)

    def mark_replaced(self) -> None:
        self._replaced = True

    def server_stopping(self) -> None:
        self._server_stopping = True

    def model_unloaded(self) -> None:
        self._model_unloaded = True

    def add(self, job: Job) -> None:
        infer, iterative = job.infer, self._owner.spec.iterative
        sequence = self.by_id.get(id_of(infer)) or Sequence(id_of(infer))
        if not iterative:
            self.by_id[sequence.id] = sequence
        if starts(infer):
            sequence.pinned, sequence.superseded = infer.pinned, False
        sequence.open = not (iterative or ends(infer))
        self.waiting.add(sequence, job)
        self.mark(sequence)

    def mark(self, sequence: Sequence) -> None:
        self._quiet.pop(sequence, None)
        self._marked[sequence] = None
        self._timers.wake(self._owner)

    def close(self, sequence: Sequence) -> None:
        sequence.open = False
        self.mark(sequence)

    def cut(
        self,
        sequence: Sequence,
        job: Job | None,
        why: str,
        code: Code = Code.INVALID_ARG,
        queued_code: Code | None = None,
    ) -> None:
        """Fail its waiting requests from this one on, up to one that starts it again.

        Those get `queued_code` if it is given. Requests that come later get `code`.
        """
        self.mark(sequence)
        failure = self._router.ending(sequence.id, why, code)
        while job is not None:
            if starts(job.infer):
                return
            following = self.waiting.remove(job)
            self._end(job, Failure(failure.message, queued_code or code), FailureCause.OTHER)
            job = following
        if sequence.open:
            sequence.open = False
            self._router.note_ending(sequence.id, failure)

    def evict(self, worker: Worker, why: str) -> None:
        """Its worker is lost, and with it whatever the model kept for its sequences."""
        if seat := self.seats.pop(worker, None):
            for sequence in list(seat.sequences):
                self.cut(sequence, sequence.jobs.first, why, Code.INTERNAL)
                self._unseat(sequence, seat)

    def advance(self, now_ns: int) -> None:
        """Afterwards every sequence that can run has a request on offer."""
        for seat in self.seats.values():
            if (self._replaced or seat.worker.retiring) and not seat.overdue:
                self._limit_stay(seat, now_ns)
        while True:
            while self._marked:
                marked, self._marked = self._marked, {}
                for sequence in marked:
                    self._settle(sequence, now_ns)
            self._fill_slots()
            if not (self._marked or self._expire_one(now_ns)):
                return

    def _limit_stay(self, seat: InstanceSlots, now_ns: int) -> None:
        limit_ns = self._owner.options.sequence_drain_ns
        seat.limit_stay(now_ns + limit_ns if limit_ns else NEVER, now_ns)
        if seat.overdue:
            for sequence in seat.sequences:
                self.mark(sequence)

    def _fill_slots(self) -> None:
        line = self.waiting.line
        while line and (seats := [seat for seat in self.seats.values() if seat.has_room]):
            sequence = next(iter(line))
            self.waiting.leave_line(sequence)
            min(seats, key=lambda seat: len(seat.sequences)).add(sequence)
            self.mark(sequence)

    def _expire_one(self, now_ns: int) -> bool:
        if not self._quiet:
            return False
        sequence, due_ns = next(iter(self._quiet.items()))
        if now_ns >= due_ns:
            limit = f"{self._rules.idle_ns // 1000} microseconds (max_sequence_idle_microseconds)"
            self.cut(sequence, None, f"it was idle for {limit}")
        elif self._model_unloaded:
            self.cut(sequence, None, "the model was unloaded")
        elif self._server_stopping and self.waiting.line:  # The server waits for those in the line.
            self.cut(sequence, None, "the server is stopping", Code.UNAVAILABLE)
        return not sequence.open

    def _settle(self, sequence: Sequence, now_ns: int) -> None:
        seat = sequence.seat
        if seat and seat.overdue and sequence.open and not sequence.jobs.starts:
            limit_ms = self._owner.options.sequence_drain_ns // MILLISECOND_NS
            why = f"its worker was replaced {limit_ms} ms ago (shoal.sequence_drain_ms)"
            self.cut(sequence, None, why)  # Its accepted requests still run.
        if sequence.current and not self._make_way(sequence, sequence.current):
            return
        if job := sequence.jobs.first:
            self._offer(sequence, job)
        elif not sequence.open:
            self.waiting.leave_line(sequence)
            if self.by_id.get(sequence.id) is sequence:
                del self.by_id[sequence.id]
            if seat is not None:
                self._unseat(sequence, seat)
        elif not sequence.unanswered:
            self._quiet[sequence] = now_ns + self._rules.idle_ns

    def _make_way(self, sequence: Sequence, current: Job) -> bool:
        """Return whether the next request can follow the current one."""
        seat = sequence.seat
        if sequence.in_batch:
            return False
        if sequence.rescheduled and not current.answered:
            if seat is not None and sequence.offered is None:
                seat.offer(sequence, current)
            return False
        if self._rules.states and not current.answered:  # A response may yet bring state.
            return False
        if seat is not None:
            seat.retract(sequence)
        sequence.current = None
        return True

    def _offer(self, sequence: Sequence, job: Job) -> None:
        if sequence.offered is not None:
            return
        if sequence.seat and starts(job.infer):
            self._states.clear(sequence.state)
            if sequence.seat.worker.retiring:
                self._unseat(sequence, sequence.seat)
        if sequence.seat is None:
            self.waiting.join_line(sequence)
        else:
            sequence.seat.offer(sequence, job)

    def _unseat(self, sequence: Sequence, seat: InstanceSlots) -> None:
        seat.remove(sequence)
        self._states.clear(sequence.state)
        self.waiting.keep_time(sequence.jobs)
        if seat.worker.retiring and not seat.sequences:
            seat.worker.stop_if_drained()
