"""The dispatcher of a model with sequences: it admits requests, and runs those on offer."""

from collections.abc import Callable, Iterator

from shoal.config.request_checks import RequestChecker
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, SequenceState
from shoal.ipc.messages.inference import Reply
from shoal.ipc.reports.models import FailureCause, Refusal, Statistics
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queues.dispatcher import EXPIRED, Dispatcher, start_iterating
from shoal.scheduler.core.queues.worker import Batch, BatchWorker, SequenceWorker
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.queue_space import ALL_QUEUES_FULL, QueueSpace, QueueUsage
from shoal.scheduler.core.requests.reply_sender import CANCELLED, ReplySender
from shoal.scheduler.core.requests.spans import NOT_RUN
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.sequences.flags import SequenceId, did_not_run, ends, id_of, starts
from shoal.scheduler.core.sequences.router import (
    SequenceHost,
    SequenceRouters,
    check_distinct,
    check_id,
    id_is_text,
)
from shoal.scheduler.core.sequences.sequence import InstanceSlots, Sequence
from shoal.scheduler.core.sequences.state import StateBudget
from shoal.scheduler.core.sequences.step_order import StepOrder
from shoal.scheduler.core.sequences.table import SequenceTable
from shoal.scheduler.core.timers import NEVER, Timers


class _ObservedSender(ReplySender):
    """A `ReplySender` that also reports each last reply to `on_answer`.

    The failure that it reports is the worker's. It is None for a job that the scheduler failed.
    """

    def __init__(
        self,
        statistics: Statistics,
        timers: Timers,
        ledger: Ledger,
        on_answer: Callable[[Job, Failure | None], None],
    ) -> None:
        super().__init__(statistics, timers, ledger)
        self._on_answer = on_answer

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
                self._on_answer(job, None if times is NOT_RUN else reply.failure)


class SequenceDispatcher(Dispatcher):
    """Connects one generation's `SequenceTable` to its clients and its workers.

    The table decides which requests may run. This class turns those into batches, and aborts a
    sequence when one of its requests fails in a way that may have lost its state. It is also the
    router's `SequenceHost` and its workers' `SequenceOwner`, which explain their methods.
    """

    def __init__(
        self,
        generation: Generation,
        *,
        limits: Limits,
        timers: Timers,
        outbox: Outbox,
        ledger: Ledger,
        queue_space: QueueSpace,
        tickets: Iterator[int],
        states: StateBudget,
        sequence_routers: SequenceRouters,
        step_order: StepOrder,
    ) -> None:
        spec, statistics = generation.spec, generation.statistics
        super().__init__(
            generation.label, spec, statistics, timers, outbox, ledger, queue_space, tickets
        )
        self.sender = _ObservedSender(statistics, timers, ledger, self._answered)
        self.version = statistics.version
        self.checker = RequestChecker(spec)
        self._generation = generation
        self._has_declared_state = bool(spec.sequences and spec.sequences.states)
        self._states = states
        self._step_order = step_order
        self._sequence_routers = sequence_routers
        self._router = sequence_routers.add(generation, self)
        self._table = SequenceTable(
            self, self._router, self._end, limits, timers, queue_space, states
        )
        self.sequences = self._table.by_id
        self._waiting = self._table.waiting
        self._on_start: Callable[[Job], None] | None = None
        self._batched: dict[Job, Sequence] = {}  # The jobs that are in a running batch.
        # The sequence of each job that has begun to run and has not had its last reply, by ticket.
        self._unanswered: dict[int, Sequence] = {}

    @property
    def pending(self) -> int:
        return len(self._waiting.sequence_of)

    @property
    def has_sequences(self) -> bool:
        """Whether any sequence has a slot."""
        return any(slots.sequences for slots in self._table.slots_by_worker.values())

    # Called for clients' requests, and by the pool and the router.

    def submit(self, job: Job, alone: bool = False) -> None:
        infer = job.infer
        self._ledger.hold(infer.inputs)
        infer.ticket = next(self._tickets)
        self._statistics.last_request_ns = job.arrived_ns
        if self.spec.iterative:
            start_iterating(infer, str(infer.ticket) if id_is_text(self.spec) else infer.ticket)
        # Only a client's own start may go to another version. The version of a step or a call has
        # been chosen together with the rest of its request.
        if starts(infer) and not job.nested:
            self._router.choose_host(infer, self, self._generation).admit(job)
        else:
            self.admit(job)

    def admit(self, job: Job) -> None:
        """Check a job's sequence id, and queue the job in the generation that has its sequence."""
        infer = job.infer
        host: SequenceHost = self
        try:
            if id_of(infer) and not starts(infer):
                host = self._router.host_of(infer, self)
            check_id(infer, host.spec)
            if starts(infer):
                check_distinct(id_of(infer), self.sequences, self.spec)
        except ShoalError as error:
            failure = Failure.of(error)
            self._end(job, failure, FailureCause.OTHER)
            self._step_order.abort_sequence_of(job, self._statistics.model, self.version, failure)
        else:
            host.enqueue(job)

    def withdraw(
        self, job: Job, failure: Failure, cause: FailureCause | Refusal = FailureCause.OTHER
    ) -> None:
        sequence = self._waiting.sequence_of[job]
        following = self._waiting.remove(job)
        self._end(job, failure, cause)
        self._abort_after(job, sequence, following, failure)

    def refuse_all(self, reason: str) -> None:
        sequences = dict.fromkeys(self._waiting.sequence_of.values())
        for job in list(self._waiting.sequence_of):
            self._waiting.remove(job)
            self.refuse(job, reason, Refusal.UNAVAILABLE)
        for sequence in sequences | dict.fromkeys(self.sequences.values()):
            self._table.abort_sequence(sequence, None, reason, Code.UNAVAILABLE)

    def usage(self) -> QueueUsage | None:
        return self._waiting.usage()

    def refuse_newest(self) -> None:
        self.withdraw(self._waiting.newest(), self._refusal(ALL_QUEUES_FULL), Refusal.QUEUE_FULL)

    def hand_over(self, successor_for: Callable[[Job], Dispatcher | None]) -> None:
        """Pass the sequences that wait for a slot to a successor. Each is offered only once.

        One whose id has since been started again elsewhere stays here, because its start would
        restart that later sequence.
        """
        for sequence in self._waiting.take_newcomers():
            first = sequence.jobs.first
            if first is None or sequence.superseded:
                continue
            if successor := successor_for(first):
                closed = not sequence.open
                self._table.close(sequence)
                for job in list(sequence.jobs):
                    self._waiting.remove(job)
                    successor.admit(job)
                # Its start has reopened the sequence in the successor. If the sequence was aborted
                # here, it must be aborted there too.
                if closed and isinstance(successor, SequenceDispatcher):
                    successor._abort_inherited(sequence)

    def is_open(self, sequence_id: SequenceId) -> bool:
        sequence = self.sequences.get(sequence_id)
        return sequence is not None and sequence.open

    def supersede(self, sequence: Sequence) -> None:
        sequence.superseded = True
        self._table.close(sequence)

    def abort_sequence(self, sequence: Sequence, why: str) -> None:
        self._table.abort_sequence(sequence, None, why)

    def report_starts_to(self, callback: Callable[[Job], None]) -> None:
        """For `preserve_ordering`: `callback` is given each job as it first enters a batch."""
        self._on_start = callback

    def mark_replaced(self) -> None:
        self._table.mark_replaced()

    def server_stopping(self) -> None:
        """No request may wait any longer for the slot of an idle sequence."""
        self._table.server_stopping()
        self._timers.wake(self)

    def model_unloaded(self) -> None:
        """No client can reach the model any longer, so a sequence ends as soon as it is idle."""
        self._table.model_unloaded()
        self._timers.wake(self)

    def dispose(self) -> None:
        super().dispose()
        self._sequence_routers.remove(self._generation)

    def worker_for(self, job: Job) -> BatchWorker | None:
        """The worker on which a waiting job's sequence has its slot, or None."""
        slots = self._waiting.sequence_of[job].instance_slots
        return slots.worker if slots else None

    # Called by instances.

    def worker_joined(self, worker: SequenceWorker) -> None:
        super().worker_joined(worker)
        worker.serve_sequences_of(self)
        self._table.add_worker(worker)

    def worker_killed(self, worker: SequenceWorker, failure: Failure) -> None:
        """End the worker's sequences now, so that nothing it still sends can move one on."""
        worker.fail_work(failure)
        self._table.evict(worker, failure.message)

    def worker_left(self, worker: BatchWorker, failure: Failure) -> None:
        super().worker_left(worker, failure)
        self._table.evict(worker, failure.message)

    def needs(self, worker: SequenceWorker) -> bool:
        self._timers.wake(self)  # The worker may have begun to retire, which `advance` must see.
        return bool(self._table.slots_by_worker[worker].sequences)

    def run_rescheduled(self, worker: BatchWorker) -> None:
        self._timers.wake(self)  # Rescheduled requests join the same batches as new ones.

    def store_state(self, message: SequenceState) -> None:
        """Keep the state that a request has left, or abort its sequence if there is no room."""
        sequence = self._unanswered.get(message.ticket)
        job = sequence.current if sequence else None
        if sequence is None or job is None or ends(job.infer):
            self._ledger.discard(message.state)
        elif not self._states.update(sequence.state, message.state):
            limit = f"{self._states.budget_bytes} bytes, an eighth of --shm-budget"
            why = f"the state of all sequences may take {limit}"
            failure = self._router.abort_error(sequence.id, why, Code.UNAVAILABLE)
            self.sender.fail(job, failure, Refusal.MEMORY)
            self._table.abort_sequence(sequence, sequence.jobs.first, why)
            if job.runner is not None:
                job.runner.cancel(job)  # So that a model that streams can stop.

    def complete(self, batch: Batch, done: BatchDone) -> None:
        sequences = [self._batched[job] for job in batch.jobs]
        self._leave_batch(batch, done.rescheduled)
        super().complete(batch, done)
        if done.raised:
            for job, sequence in zip(batch.jobs, sequences, strict=True):
                # A job that is answered will not be retried, and the model may or may not have
                # changed its state.
                if job.answered:
                    self._abort_after(
                        job, sequence, sequence.jobs.first, Failure("the model raised an exception")
                    )

    def time_out(self, job: Job, failure: Failure) -> None:
        sequence = self._unanswered.get(job.infer.ticket)
        super().time_out(job, failure)
        if sequence is not None:
            self._abort_after(job, sequence, sequence.jobs.first, failure)

    def lose(self, batch: Batch, failure: Failure) -> None:
        self.sender.trace_failed_attempt(batch.jobs, batch.started_ns, failure)
        self._leave_batch(batch, ())
        for job in batch.jobs:
            self._end(job, failure, FailureCause.BACKEND)
        if not batch.blameless:
            self.run_singly_after_failure(len(batch.jobs))

    def advance(self, now_ns: int) -> None:
        # The table goes first, so that a request takes a free slot even if its time is up.
        self._table.advance(now_ns)
        while job := self._waiting.expired(now_ns):
            failure = self._refusal(f"{EXPIRED} for a sequence slot")
            self.withdraw(job, failure, Refusal.QUEUE_TIMEOUT)
        due_ns = self._table.due_ns
        for worker in list(self._idle):
            due_ns = min(due_ns, self._dispatch(self._table.slots_by_worker[worker], now_ns))
        self._timers.wake_at(self, due_ns)
        if self._on_advance is not None:
            self._on_advance()

    def enqueue(self, job: Job) -> None:
        if starts(job.infer):
            self._router.start(job.infer, self.version, self)
        sequence = self.sequences.get(id_of(job.infer))
        reason = self.unavailable_reason or self._waiting.refusal(job, sequence)
        if reason:
            cause = Refusal.UNAVAILABLE if self.unavailable_reason else Refusal.QUEUE_FULL
            self.refuse(job, reason, cause)
            if sequence is not None:  # The client may have sent the next request already.
                self._table.abort_sequence(
                    sequence, None, did_not_run(self._refusal(reason).message)
                )
            return
        if self._bind is not None:
            self._bind(job)
        job.apply_latency_target(self.options.latency_target_ns)
        self._table.add(job)

    def _abort_after(
        self, job: Job, sequence: Sequence, following: Job | None, failure: Failure
    ) -> None:
        """Abort a sequence because `job` failed, and fail its queued jobs from `following` on."""
        queued_code = Code.CANCELLED if job.cancelled else None
        self._table.abort_sequence(
            sequence, following, did_not_run(failure.message), queued_code=queued_code
        )

    def _abort_inherited(self, inherited: Sequence) -> None:
        """Abort this generation's copy of a sequence that was closed before it was handed over."""
        if sequence := self.sequences.get(inherited.id):
            self._table.abort_sequence(sequence, None, "a request of it did not run")

    def _dispatch(self, slots: InstanceSlots, now_ns: int) -> int:
        """Give an idle instance a batch if one is due. Return when to try again, or `NEVER`."""
        jobs = slots.choose(NEVER if self._flushing else now_ns, self._unbatched)
        if not jobs:
            return slots.due_ns()
        worker = slots.worker
        if worker.may_run():
            for job in jobs:
                self._enter_batch(slots, job)
            self.worker_unavailable(worker)
            worker.run(Batch(jobs, now_ns))
        return NEVER

    def _enter_batch(self, slots: InstanceSlots, job: Job) -> None:
        if sequence := self._unanswered.get(job.infer.ticket):  # The job was rescheduled.
            slots.retract(sequence)
        else:
            sequence = self._unanswered[job.infer.ticket] = self._waiting.sequence_of[job]
            sequence.unanswered += 1
            self._waiting.remove(job)
            if self._on_start is not None:
                self._on_start(job)
        self._batched[job] = sequence
        sequence.current, sequence.in_batch = job, True
        job.infer.state = list(sequence.state.values())
        self._ledger.hold(job.infer.state)

    def _leave_batch(self, batch: Batch, rescheduled: tuple[int, ...]) -> None:
        for job in batch.jobs:
            sequence = self._batched.pop(job)
            sequence.in_batch, sequence.rescheduled = False, job.infer.ticket in rescheduled
            self._ledger.release(job.infer.state or ())
            self._table.mark(sequence)

    def _answered(self, job: Job, failure: Failure | None) -> None:
        """A job has had its last reply. Abort its sequence if the state can no longer be trusted.

        A model that returns an error knows its own state, so the sequence goes on. It is aborted if
        the model gave the job up after a cancel, or had no memory for the response.
        """
        if (sequence := self._forget_running(job)) is None:
            return
        if job.cancelled and self.spec.decoupled and self._has_declared_state:
            failure = failure or CANCELLED  # The state that a cancelled stream sends is dropped.
        if failure is not None and (job.cancelled or failure.code is Code.UNAVAILABLE):
            self._abort_after(job, sequence, sequence.jobs.first, failure)

    def _forget_running(self, job: Job) -> Sequence | None:
        """Stop counting a job as running. Return its sequence, or None if it had not begun."""
        if sequence := self._unanswered.pop(job.infer.ticket, None):
            sequence.unanswered -= 1
            self._table.mark(sequence)
        return sequence

    def _may_retry(self) -> bool:
        """A model that keeps its own state may have changed it before the batch failed."""
        return super()._may_retry() and self._has_declared_state

    def _requeue(self, job: Job) -> None:
        sequence = self._forget_running(job)
        assert sequence is not None
        sequence.current = None
        self._waiting.add(sequence, job, before=sequence.jobs.first)
