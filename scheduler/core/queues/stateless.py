"""The dispatcher of a model without sequences: one queue, and any instance for any batch."""

from collections.abc import Callable, Iterator
from typing import Final

from shoal.config.model import ModelOptions, ModelSpec
from shoal.config.scheduling import QueuePolicy
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.reports.models import FailureCause, Refusal, Statistics
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queues.ahead import BatchesAhead
from shoal.scheduler.core.queues.backlog import Backlog
from shoal.scheduler.core.queues.dispatcher import EXPIRED, Dispatcher, start_iterating
from shoal.scheduler.core.queues.forecast import Forecast
from shoal.scheduler.core.queues.worker import Batch, SequenceWorker, Worker
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.queue_space import CROWDED, QueueSpace, QueueUsage
from shoal.scheduler.core.requests.timeouts import Timeouts
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, Timers

_TOO_LATE: Final = (  # Triton would let it wait, and then give the first three words.
    "Request timeout expired, or would: given its timeout or latency target, "
    "the model is too busy to meet its deadline"
)
# Beside a longer batch than this, the round trip to the next is too small to matter.
_SHORT_BATCH_NS: Final = 20 * MILLISECOND_NS


class StatelessDispatcher(Dispatcher):
    def __init__(
        self,
        label: str,
        spec: ModelSpec,
        statistics: Statistics,
        *,
        limits: Limits,
        timers: Timers,
        outbox: Outbox,
        ledger: Ledger,
        queue_space: QueueSpace,
        tickets: Iterator[int],
    ) -> None:
        super().__init__(label, spec, statistics, timers, outbox, ledger, queue_space, tickets)
        self._backlog = Backlog(spec, limits, queue_space, self)
        self._ahead = BatchesAhead(self._backlog, self, spec.repeatable, outbox, ledger)
        self._ahead_below_ns = 0  # A batch is sent ahead if the last took less than this.
        self._last_batch_ns = _SHORT_BATCH_NS
        self._full_rows = spec.batching.preferred_rows[-1] if spec.batching else 1
        self._refusals = Timeouts(self)
        self._delays = Timeouts(self)
        self._targets = Timeouts(self)
        self._next_timeout_ns = NEVER  # No later than the first of those three.
        self._waits_to_fill = spec.batching is not None and spec.batching.max_delay_ns > 0
        if any(one.allow_timeout_override and not one.delays for one in self._backlog.policies):
            self._backlog.start_forecast()

    @property
    def pending(self) -> int:
        return self._backlog.count

    def update(self, options: ModelOptions) -> None:
        super().update(options)
        if options.latency_target_ns:
            self._backlog.start_forecast(self._ahead.staged)
        self._choose_sending()

    def joined(self, worker: SequenceWorker) -> None:
        super().joined(worker)
        self._choose_sending()

    def left(self, worker: Worker, failure: Failure) -> None:
        super().left(worker, failure)
        for job in self._ahead.forget(worker):
            if not self._may_retry():
                self.withdraw(job, failure, FailureCause.BACKEND)
        self._timers.wake(self)

    def submit(self, job: Job, alone: bool = False) -> None:
        self._ledger.hold(job.infer.inputs)
        job.infer.ticket = next(self._tickets)
        if self.spec.iterative:
            start_iterating(job.infer, job.infer.ticket)
        self._statistics.last_request_ns = job.arrived_ns
        backlog, idle = self._backlog, self._idle
        # Under light load there is nothing to wait for or to batch with, so skip the queue.
        at_once = (
            alone and idle and not (self._waits_to_fill or backlog.count or self.unavailable_reason)
        )
        if at_once and not idle[0].rate_limited:
            if self._bind is not None:
                self._bind(job)
            worker = idle.popleft()
            worker.run(self._batch_of(worker, [job], job.arrived_ns))
        else:
            self.admit(job)

    def admit(self, job: Job) -> None:
        backlog = self._backlog
        if self._bind is not None:
            self._bind(job)
        policy = backlog.place(job)
        exempt = job.admitted or job.suspect  # Admitted with its first piece, or before it ran.
        if self.unavailable_reason:
            self.refuse(job, self.unavailable_reason, Refusal.UNAVAILABLE)
            return
        if not exempt and backlog.refusal(job, policy) and (reason := self._make_room(job, policy)):
            self.refuse(job, reason, Refusal.QUEUE_FULL)
            return
        backlog.add(job)
        self._timers.wake(self)
        timed = policy.timeout_ns or policy.allow_timeout_override
        if exempt:
            job.deadline_ns = NEVER
        elif timed or self.options.latency_target_ns or job.deadline_ns != NEVER:
            self._set_times(job, policy)
            if job.deadline_ns != NEVER:
                self._refuse_if_hopeless(job)

    def withdraw(
        self, job: Job, failure: Failure, cause: FailureCause | Refusal = FailureCause.OTHER
    ) -> None:
        self._ahead.recall(job)
        self._backlog.remove([job])
        self._end(job, failure, cause)
        self._timers.wake(self)

    def refuse_all(self, reason: str) -> None:
        self._ahead.recall_all()
        # With no trouble, those that a worker still holds may yet run or be handed over.
        for job in [
            *(self._ahead.staged if self.unavailable_reason else ()),
            *self._backlog.jobs(),
        ]:
            self._turn_out(job, reason, Refusal.UNAVAILABLE)

    def usage(self) -> QueueUsage | None:
        return self._backlog.usage()

    def refuse_newest(self) -> None:
        self._turn_out(self._backlog.queue.last(), CROWDED, Refusal.QUEUE_FULL)

    def hand_over(self, successor_for: Callable[[Job], Dispatcher | None]) -> None:
        self._ahead.recall_all()
        for job in self._backlog.jobs():
            if successor := successor_for(job):
                self._backlog.remove([job])
                successor.admit(job)

    def advance(self, now_ns: int) -> None:
        backlog, idle = self._backlog, self._idle
        if self._next_timeout_ns <= now_ns:
            self._time_out(now_ns)
        due_ns = NEVER
        while idle and backlog.count:
            jobs = backlog.choose(NEVER if self._flushing else now_ns, self._unbatched)
            if not jobs:
                # A recall may come too late, and the batch then runs twice.
                if self.spec.repeatable and self._ahead.recall_any():
                    continue
                due_ns = backlog.queue.due_ns()
                break
            if backlog.forecast is not None and self._shed(jobs, backlog.forecast, now_ns):
                continue
            if (worker := self._take_worker()) is None:
                break
            if backlog.lanes.many and not (jobs[0].suspect or self._unbatched):
                self._statistics.kept_apart += backlog.queue.kept_apart(jobs)
            backlog.remove(jobs)
            worker.run(self._batch_of(worker, jobs, now_ns))
        if backlog.count:
            if self._last_batch_ns < self._ahead_below_ns and not idle:
                self._send_ahead(now_ns)
            self._timers.wake_at(self, min(due_ns, self._next_timeout_ns))
        if self._on_advance is not None:
            self._on_advance()

    def run_rescheduled(self, worker: Worker) -> None:
        jobs = self._backlog.lanes.first_batch(worker.resumable_jobs())
        if jobs and worker.may_run():
            self.worker_unavailable(worker)
            worker.run(Batch(jobs, self._timers.now_ns, rescheduled=True))

    def recall_from(self, worker: Worker) -> None:
        self._ahead.recall_from(worker)
        self._timers.wake(self)

    def take_sent_batch(self, worker: Worker, started: bool) -> Batch | None:
        jobs = self._ahead.settle(worker, started)
        self._timers.wake(self)
        return self._batch_of(worker, jobs, self._timers.now_ns) if jobs else None

    def complete(self, batch: Batch, done: BatchDone) -> None:
        duration_ns = self._last_batch_ns = self._timers.now_ns - batch.started_ns
        if (forecast := self._backlog.forecast) is not None:
            forecast.ended(batch.jobs, None if done.raised else duration_ns)
        Dispatcher.complete(self, batch, done)

    def lose(self, batch: Batch, failure: Failure) -> None:
        if (forecast := self._backlog.forecast) is not None:
            forecast.ended(batch.jobs, None)
        self._retry_or_fail(batch, failure)

    def _requeue(self, job: Job) -> None:
        self._backlog.add(job)

    def _take_worker(self) -> Worker | None:
        for worker in self._idle:
            if not worker.rate_limited or worker.may_run():
                self._idle.remove(worker)
                return worker
        return None

    def _batch_of(self, worker: Worker, jobs: list[Job], now_ns: int) -> Batch:
        backlog = self._backlog
        if backlog.forecast is not None:
            backlog.forecast.began(jobs, now_ns, cold=not worker.batches_started)
        if backlog.lanes.padding is not None:
            backlog.lanes.count_padding(jobs, self._statistics)
        return Batch(jobs, now_ns)

    def _choose_sending(self) -> None:
        wanted, spec = self.options.send_ahead, self.spec
        if (
            wanted is False
            or self._backlog.ranked
            or (not wanted and (spec.decoupled or spec.iterative))
        ):  # Once sent, it could not yield to a priority.
            self._ahead_below_ns = 0
        elif wanted or (spec.repeatable and any(one.on_gpu for one in self._workers)):
            self._ahead_below_ns = NEVER
        else:  # With one worker, no other can come to idle while the batch is held.
            self._ahead_below_ns = _SHORT_BATCH_NS if len(self._workers) == 1 else 0

    def _send_ahead(self, now_ns: int) -> None:
        """Only a full batch goes, since any other might yet grow."""
        forecast = self._backlog.forecast
        for worker in self._workers:
            if worker.can_take_next:
                jobs = self._backlog.choose(now_ns, self._unbatched)
                if sum([job.infer.rows for job in jobs]) < self._full_rows or jobs[0].suspect:
                    return
                if forecast is not None and not forecast.has_time(jobs, now_ns):
                    return
                worker.expect_next(self)
                self._ahead.send(worker, jobs)

    def _make_room(self, job: Job, policy: QueuePolicy) -> str | None:
        """Return why the job is refused after all, if it is."""
        if self._idle:
            self.advance(self._timers.now_ns)  # What an idle instance can take does not count.
        while refusal := self._backlog.refusal(job, policy):
            if (lesser := self._backlog.yielding_to(job, policy)) is None:
                return refusal
            reason = f"{refusal}, and one of higher priority took its place"
            self._turn_out(lesser, reason, Refusal.PRIORITY)
        return None

    def _set_times(self, job: Job, policy: QueuePolicy) -> None:
        job.aim_within(self.options.latency_target_ns)
        own_ns = job.timeout_ns if policy.allow_timeout_override else NEVER
        timeout_ns = min(own_ns, job.arrived_ns + (policy.timeout_ns or NEVER))
        if timeout_ns < NEVER:
            (self._delays if policy.delays else self._refusals).add(job, timeout_ns)
        if job.deadline_ns < (NEVER if policy.delays else timeout_ns):
            self._targets.add(job, job.deadline_ns)
        if not policy.delays:
            job.deadline_ns = min(job.deadline_ns, own_ns)
        self._next_timeout_ns = min(self._next_timeout_ns, timeout_ns, job.deadline_ns)

    def _time_out(self, now_ns: int) -> None:
        while job := self._refusals.take(now_ns):
            self._turn_out(job, EXPIRED, Refusal.QUEUE_TIMEOUT)
        while job := self._delays.take(now_ns):
            self._backlog.delay(job)
            if job.place is not None:  # Under `preserve_ordering`, it holds up no other now.
                job.place.leave()
        while job := self._targets.take(now_ns):
            if self._overloaded():
                self._turn_out(job, _TOO_LATE, Refusal.DEADLINE)
            else:  # It waits for a batch to fill, or for a worker to start, and not for others.
                job.deadline_ns = NEVER
        timeouts = self._refusals, self._delays, self._targets
        self._next_timeout_ns = min([one.next_ns for one in timeouts])

    def _overloaded(self) -> bool:
        """Whether requests wait because the workers are busy, and not because none has loaded."""
        return self.has_working_worker and all(one.waits_for_resources for one in self._idle)

    def _refuse_if_hopeless(self, job: Job) -> None:
        forecast, now_ns = self._backlog.start_forecast(self._ahead.staged), self._timers.now_ns
        if self._idle and forecast.fills_a_batch:
            self.advance(now_ns)  # To see whether an instance is still free for this one.
        if job.queue is self and job not in self._ahead.staged and self._overloaded():
            shortfall_ns = forecast.shortfall_ns(job, self._backlog.queue, now_ns)
            if shortfall_ns > 0:
                late_ms = -(-shortfall_ns // MILLISECOND_NS)
                reason = f"{_TOO_LATE}, which it would miss by about {late_ms} ms"
                self._turn_out(job, reason, Refusal.DEADLINE)

    def _shed(self, jobs: list[Job], forecast: Forecast, now_ns: int) -> bool:
        """Refuse some of a batch that would be late, if others can have their places or time."""
        if len(self._idle) > 1 or self._backlog.count == 1 or jobs[0].suspect:
            return False
        late = [job for job in forecast.late(jobs, now_ns) if job.arrived_ns < self.active_ns]
        # With none to take their places the batch shrinks, and the rest may then be in time.
        for job in late[: max(self._backlog.count - len(jobs), len(late) // 2, 1)]:
            forecast.misjudged()
            self._turn_out(job, _TOO_LATE, Refusal.DEADLINE)
        return bool(late)

    def _turn_out(self, job: Job, reason: str, refusal: Refusal) -> None:
        self.withdraw(job, self._refusal(reason), refusal)
