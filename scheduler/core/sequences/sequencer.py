"""The dispatcher of a model with sequences: admits requests, and runs what its roster offers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal.config.model import ModelSpec
from shoal.config.request_checks import RequestChecker
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, SequenceState
from shoal.ipc.messages.inference import Reply
from shoal.ipc.reports.models import FailureCause, Refusal, Statistics
from shoal.scheduler.core.agenda import NEVER
from shoal.scheduler.core.answers import CANCELLED, Answers
from shoal.scheduler.core.dispatcher import EXPIRED, Batch, Dispatcher, start_iterating
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.queue_space import CROWDED, Usage
from shoal.scheduler.core.sequences.register import Register, check_distinct, check_id, id_is_text
from shoal.scheduler.core.sequences.roster import Roster
from shoal.scheduler.core.sequences.seat import Seat
from shoal.scheduler.core.sequences.sequence import Sequence, did_not_run, ends, id_of, starts
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.spans import UNRUN

if TYPE_CHECKING:
    from shoal.scheduler.core.instance import Instance


class _WatchedAnswers(Answers):
    on_answer: Callable[[Job, Failure | None], None]  # With the failure that its worker gave.

    def finish_batch(
        self,
        jobs: list[Job],
        replies: list[Reply | None],
        started_ns: int,
        times: BatchDone,
        failed: FailureCause | None = None,
    ) -> None:
        for job, reply in zip(jobs, replies, strict=True):
            if reply is not None:
                super().finish_batch([job], [reply], started_ns, times, failed)
                self.on_answer(job, None if times is UNRUN else reply.failure)


class Sequencer(Dispatcher):
    def __init__(
        self, label: str, spec: ModelSpec, statistics: Statistics, services: Services
    ) -> None:
        super().__init__(label, spec, statistics, services)
        self.answers = answers = _WatchedAnswers(statistics, services)
        answers.on_answer = self._answered
        self.version = statistics.version
        self.signature = RequestChecker(spec)
        self._has_declared_state = bool(spec.sequences and spec.sequences.states)
        self._states = services.states
        self._step_order = services.step_order
        self._registers = services.registers
        self._register = self._registers.setdefault(
            statistics.model, Register(statistics.model, services.directory)
        )
        self._register.sequencers[self] = None
        self.roster = Roster(self, self._register, services, self._end)
        self.sequences = self.roster.by_id
        self._waiting = self.roster.waiting
        self._batched: dict[Job, Sequence] = {}
        self._unanswered: dict[int, Sequence] = {}  # By ticket, for jobs that have begun.

    @property
    def pending(self) -> int:
        return len(self._waiting.sequence_of)

    @property
    def has_sequences(self) -> bool:
        return any(seat.sequences for seat in self.roster.seats.values())

    # What clients and the pool say.

    def submit(self, job: Job, alone: bool = False) -> None:
        infer = job.infer
        self._ledger.hold(infer.inputs)
        infer.ticket = next(self._tickets)
        self._statistics.last_request_ns = job.arrived_ns
        if self.spec.iterative:
            start_iterating(infer, str(infer.ticket) if id_is_text(self.spec) else infer.ticket)
        # A step or a call has had its version chosen, together with the rest of its request.
        chooses = starts(infer) and not job.nested
        (self._register.take_turn(infer, self) if chooses else self).admit(job)

    def admit(self, job: Job) -> None:
        infer, owner = job.infer, self
        try:
            if id_of(infer) and not starts(infer):
                owner = self._register.owner_of(infer, self)
            check_id(infer, owner.spec)
            if starts(infer):
                check_distinct(id_of(infer), self.sequences, self.spec)
        except ShoalError as error:
            failure = Failure.of(error)
            self._end(job, failure, FailureCause.OTHER)
            self._step_order.cut_for(job, self._statistics.model, self.version, failure)
        else:
            owner._enqueue(job)

    def withdraw(
        self, job: Job, failure: Failure, cause: FailureCause | Refusal = FailureCause.OTHER
    ) -> None:
        sequence = self._waiting.sequence_of[job]
        following = self._waiting.remove(job)
        self._end(job, failure, cause)
        self._cut_after(job, sequence, following, failure)

    def refuse_all(self, reason: str) -> None:
        sequences = dict.fromkeys(self._waiting.sequence_of.values())
        for job in list(self._waiting.sequence_of):
            self._waiting.remove(job)
            self.refuse(job, reason, Refusal.UNAVAILABLE)
        for sequence in sequences | dict.fromkeys(self.sequences.values()):
            self.roster.cut(sequence, None, reason, Code.UNAVAILABLE)

    def usage(self) -> Usage | None:
        return self._waiting.usage()

    def refuse_newest(self) -> None:
        self.withdraw(self._waiting.newest(), self._refusal(CROWDED), Refusal.QUEUE_FULL)

    def hand_over(self, heir_of: Callable[[Job], Dispatcher | None]) -> None:
        """Only sequences that have not begun, and would not restart a later one of their id."""
        for sequence in self._waiting.take_newcomers():
            first = sequence.jobs.first
            if first and not sequence.superseded and (heir := heir_of(first)):
                closed = not sequence.open
                self.roster.close(sequence)
                for job in list(sequence.jobs):
                    self._waiting.remove(job)
                    heir.admit(job)
                # One that was cut after its start must not come back to life.
                if closed and isinstance(heir, Sequencer):
                    heir._cut_short(sequence)

    def wind_down(self) -> None:
        self.roster.stopping = True
        self._agenda.wake(self)

    def expect_no_more(self) -> None:
        """No client can reach the model any longer, so a sequence ends as soon as it is idle."""
        self.roster.unloaded = True
        self._agenda.wake(self)

    def dispose(self) -> None:
        super().dispose()
        del self._register.sequencers[self]
        if not self._register.sequencers:
            del self._registers[self._statistics.model]

    def host_of(self, job: Job) -> "Instance | None":
        seat = self._waiting.sequence_of[job].seat
        return seat.instance if seat else None

    # What instances say.

    def joined(self, instance: "Instance") -> None:
        super().joined(instance)
        self.roster.seats[instance] = Seat(instance, self.spec)

    def given_up(self, instance: "Instance", failure: Failure) -> None:
        """Whatever the worker still sends must not move a sequence on."""
        instance.streams.fail_all(failure)
        if instance.batch is not None:
            self.abandon(instance.batch, failure)
        self.roster.evict(instance, failure.message)

    def left(self, instance: "Instance", failure: Failure) -> None:
        super().left(instance, failure)
        self.roster.evict(instance, failure.message)

    def keeps(self, instance: "Instance") -> bool:
        self._agenda.wake(self)
        return bool(self.roster.seats[instance].sequences) and not instance.streams.crowded

    def run_rescheduled(self, instance: "Instance") -> None:
        self._agenda.wake(self)  # They batch with new requests.

    def carry(self, message: SequenceState) -> None:
        sequence = self._unanswered.get(message.ticket)
        job = sequence.current if sequence else None
        if sequence is None or job is None or ends(job.infer):
            self._ledger.discard(message.state)
        elif not self._states.update(sequence.state, message.state):
            limit = f"{self._states.budget_bytes} bytes, an eighth of --shm-budget"
            why = f"the state of all sequences may take {limit}"
            failure = self._register.ending(sequence.id, why, Code.UNAVAILABLE)
            self.answers.fail(job, failure, Refusal.MEMORY)
            self.roster.cut(sequence, sequence.jobs.first, why)
            if job.runner is not None:
                job.runner.cancel(job)  # So that a model that streams can stop.

    def complete(self, batch: Batch, done: BatchDone) -> None:
        sequences = [self._batched[job] for job in batch.jobs]
        self._leave_batch(batch, done.rescheduled)
        super().complete(batch, done)
        if done.raised:
            for job, sequence in zip(batch.jobs, sequences, strict=True):
                if job.answered:  # And not run again. Nobody knows if it has changed the state.
                    self._cut_after(
                        job, sequence, sequence.jobs.first, Failure("the model raised an exception")
                    )

    def time_out(self, job: Job, failure: Failure) -> None:
        sequence = self._unanswered.get(job.infer.ticket)
        super().time_out(job, failure)
        if sequence is not None:
            self._cut_after(job, sequence, sequence.jobs.first, failure)

    def lose(self, batch: Batch, failure: Failure) -> None:
        self.answers.cut_short(batch.jobs, batch.started_ns, failure)
        self._leave_batch(batch, ())
        for job in batch.jobs:
            self._end(job, failure, FailureCause.BACKEND)
        if not batch.blameless:
            self.isolate_culprit(len(batch.jobs))

    def advance(self, now_ns: int) -> None:
        self.roster.advance(now_ns)  # First, since no request is too late for a free slot.
        while job := self._waiting.expired(now_ns):
            failure = self._refusal(f"{EXPIRED} for a sequence slot")
            self.withdraw(job, failure, Refusal.QUEUE_TIMEOUT)
        due_ns = self.roster.due_ns
        for instance in list(self.idle):
            due_ns = min(due_ns, self._dispatch(self.roster.seats[instance], now_ns))
        self._agenda.wake_at(self, due_ns)
        if self.on_advance is not None:
            self.on_advance()

    def _enqueue(self, job: Job) -> None:
        if starts(job.infer):
            self._register.start(job.infer, self.version, self)
        sequence = self.sequences.get(id_of(job.infer))
        if reason := self.unavailable_reason or self._waiting.objection(job, sequence):
            self.refuse(
                job, reason, Refusal.UNAVAILABLE if self.unavailable_reason else Refusal.QUEUE_FULL
            )
            if sequence is not None:  # Its next request may be on its way already.
                self.roster.cut(sequence, None, did_not_run(self._refusal(reason).message))
            return
        if self.bind is not None:
            self.bind(job)
        job.aim_within(self.options.latency_target_ns)
        self.roster.add(job)

    def _cut_after(
        self, job: Job, sequence: Sequence, following: Job | None, failure: Failure
    ) -> None:
        queued_code = Code.CANCELLED if job.cancelled else None
        self.roster.cut(sequence, following, did_not_run(failure.message), queued_code=queued_code)

    def _cut_short(self, inherited: Sequence) -> None:
        if sequence := self.sequences.get(inherited.id):
            self.roster.cut(sequence, None, "a request of it did not run")

    def _dispatch(self, seat: Seat, now_ns: int) -> int:
        """Give an idle instance a batch, or return when one will be due."""
        jobs = seat.choose(NEVER if self._hurried else now_ns, self._unbatched)
        if not jobs:
            return seat.due_ns()
        if seat.instance.may_run():
            for job in jobs:
                self._enter_batch(seat, job)
            seat.instance.leave_idle()
            seat.instance.run(Batch(jobs, now_ns))
        return NEVER

    def _enter_batch(self, seat: Seat, job: Job) -> None:
        if sequence := self._unanswered.get(job.infer.ticket):  # It was rescheduled.
            seat.retract(sequence)
        else:
            sequence = self._unanswered[job.infer.ticket] = self._waiting.sequence_of[job]
            sequence.unanswered += 1
            self._waiting.remove(job)
            if self.ordering is not None:
                self.ordering.enter(job)
        self._batched[job] = sequence
        sequence.current, sequence.in_batch = job, True
        job.infer.state = list(sequence.state.values())
        self._ledger.hold(job.infer.state)

    def _leave_batch(self, batch: Batch, rescheduled: tuple[int, ...]) -> None:
        for job in batch.jobs:
            sequence = self._batched.pop(job)
            sequence.in_batch, sequence.rescheduled = False, job.infer.ticket in rescheduled
            self._ledger.release(job.infer.state or ())
            self.roster.mark(sequence)

    def _answered(self, job: Job, failure: Failure | None) -> None:
        """After an error that the model returns, it knows its state, and the sequence goes on.

        One that was given up, or whose response found no memory, is lost.
        """
        if (sequence := self._await_no_more(job)) is None:
            return
        if job.cancelled and self.spec.decoupled and self._has_declared_state:
            failure = failure or CANCELLED  # What a cancelled stream sends leaves no state.
        if failure is not None and (job.cancelled or failure.code is Code.UNAVAILABLE):
            self._cut_after(job, sequence, sequence.jobs.first, failure)

    def _await_no_more(self, job: Job) -> Sequence | None:
        if sequence := self._unanswered.pop(job.infer.ticket, None):
            sequence.unanswered -= 1
            self.roster.mark(sequence)
        return sequence

    def _may_retry(self) -> bool:
        """A model that keeps its own state may have changed it before the batch failed."""
        return super()._may_retry() and self._has_declared_state

    def _requeue(self, job: Job) -> None:
        sequence = self._await_no_more(job)
        assert sequence is not None
        sequence.current = None
        self._waiting.add(sequence, job, before=sequence.jobs.first)
