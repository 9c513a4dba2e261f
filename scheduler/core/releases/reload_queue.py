"""Under `stop_first`, holds the requests that would begin on one release and end on another.

A request to an ensemble, or to a model that makes calls, needs the workers of other models later
on. So before those workers stop, such requests are held here, and those that have begun may end.
"""

from collections.abc import Collection, Mapping
from typing import Final

from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import SequenceRequestLost
from shoal.ipc.reports.models import FailureCause, Refusal
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.queues.dispatcher import EXPIRED, QUEUE_FULL
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.reply_sender import CANCELLED, ReplySender, cannot_take
from shoal.scheduler.core.requests.timeouts import Timeouts
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.generation_table import GenerationTable
from shoal.scheduler.core.routing.interceptors import Interceptors
from shoal.scheduler.core.routing.tables import RouteTables
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.sequences.flags import SequenceId, id_of, starts
from shoal.scheduler.core.sequences.step_order import StepOrder
from shoal.scheduler.core.timers import MILLISECOND_NS, Timers

CHECK_INTERVAL_NS: Final = 10 * MILLISECOND_NS  # For whether the earlier requests have ended.


class ReloadQueue:
    """It has the limits of one model's queue."""

    def __init__(
        self,
        stopping: Collection[str],
        limits: Limits,
        timers: Timers,
        ledger: Ledger,
        models: Mapping[str, ModelLifecycle],
        ties: ModelTies,
        generations: GenerationTable,
        tables: RouteTables,
        interceptors: Interceptors,
        step_order: StepOrder,
    ) -> None:
        self.stopping = set(stopping)
        self._limits = limits
        self._timers = timers
        self._ledger = ledger
        self._models = models
        self._ties = ties
        self._generations = generations
        self._tables = tables
        self._interceptors = interceptors
        self._step_order = step_order
        self._jobs: dict[Job, Generation] = {}
        self._size_bytes = 0
        self._sequences: dict[SequenceId, list[Job]] = {}  # Those that started here, in order.
        self._lost_after: dict[Job, Failure] = {}  # Why the next of its sequence did not run.
        self._timeouts = Timeouts(self)
        self._open = False
        interceptors.add_holder(self)

    @property
    def quiet(self) -> bool:
        """Whether no client's request that has begun may still need a model that is to stop."""
        return not any(
            not (job.called or isinstance(job.queue, ReloadQueue)) and self._needs_stopping(name)
            for job, name in self._tables.in_flight()
        )

    def intercept(self, job: Job, generation: Generation) -> bool:
        if not self._needs_stopping(generation.source.name):
            return False
        if self._open:  # Its frontend has yet to hear of the switch, and the old workers have gone.
            return generation.last_table is not None and self._pass_to_successor(job, generation)
        sequence = id_of(job.infer)
        if sequence and not starts(job.infer) and sequence not in self._sequences:
            return False  # Its sequence keeps the old workers until it ends, so it must go on.
        self._ledger.hold(job.infer.inputs)
        limits, size_bytes = self._limits, self._size_bytes + job.infer.size_bytes
        if len(self._jobs) >= limits.queue_requests or (
            self._jobs and size_bytes > limits.queue_bytes
        ):
            reason = "too many requests are waiting for a reload (shoal.reload: stop_first)"
            failure = cannot_take(generation.label, f"{QUEUE_FULL}: {reason}")
            self._fail(job, generation, failure, Refusal.QUEUE_FULL)
            return True
        job.queue, self._jobs[job], self._size_bytes = self, generation, size_bytes
        if sequence:
            self._sequences.setdefault(sequence, []).append(job)
        if job.infer.details and job.infer.details.timeout_us:
            self._timeouts.add(job, job.timeout_ns)
            self._timers.wake_at(self, job.timeout_ns)
        return True

    def cancel(self, job: Job) -> None:
        self._fail(job, self._remove(job), CANCELLED, FailureCause.OTHER)

    def abort_later(self, lost: SequenceRequestLost) -> bool:
        jobs = self._sequences.get(lost.sequence_id)
        if not jobs or self._jobs[jobs[-1]].source.name != lost.model:
            return False
        self._lost_after[jobs[-1]] = Failure(lost.reason)
        return True

    def open(self) -> None:
        """Let the requests in at the end of this turn, when the new routes are in force."""
        self._open = True
        self._timers.wake_last(self)

    def close(self) -> None:
        self._interceptors.remove_holder(self)

    def advance(self, now_ns: int) -> None:
        while job := self._timeouts.take(now_ns):
            generation = self._remove(job)
            failure = cannot_take(generation.label, EXPIRED)
            self._fail(job, generation, failure, Refusal.QUEUE_TIMEOUT)
        if not self._open:
            self._timers.wake_at(self, self._timeouts.next_ns)
        elif self._jobs and self._tables.changing:
            self._timers.wake_last(self)
        else:
            self._sequences.clear()
            for job in list(self._jobs):
                self._let_in(job, generation := self._remove(job))
                if lost := self._lost_after.pop(job, None):
                    self._cut(job, generation, lost)

    def _let_in(self, job: Job, generation: Generation) -> None:
        job.table = self._tables.current
        if generation.last_table is None and job.infer.generation in self._generations.sinks:
            self._interceptors.submit(job)
        elif not self._pass_to_successor(job, generation):
            failure = cannot_take(generation.label, "it has been replaced")
            self._fail(job, generation, failure, Refusal.UNAVAILABLE)
            return
        self._ledger.release(job.infer.inputs)

    def _pass_to_successor(self, job: Job, generation: Generation) -> bool:
        successor = self._models[generation.source.name].successor(generation, job)
        if (
            successor is None
            or successor is generation
            or not successor.spec.takes_requests_for(generation.spec)
        ):
            return False
        job.infer.generation = successor.id
        self._interceptors.submit(job)
        return True

    def _needs_stopping(self, name: str) -> bool:
        return not self.stopping.isdisjoint(self._ties.reach(name))

    def _remove(self, job: Job) -> Generation:
        job.queue = None
        self._size_bytes -= job.infer.size_bytes
        return self._jobs.pop(job)

    def _fail(
        self, job: Job, generation: Generation, failure: Failure, cause: FailureCause | Refusal
    ) -> None:
        ReplySender(generation.statistics, self._timers, self._ledger).fail(job, failure, cause)
        self._ledger.release(job.infer.inputs)
        # Its sequence ends here. Earlier requests of it that are still waiting go first.
        jobs = self._sequences.get(id_of(job.infer), [])
        place = jobs.index(job) if job in jobs else len(jobs)
        del jobs[place : place + 1]
        if place:
            self._lost_after[jobs[place - 1]] = failure
        else:
            self._cut(job, generation, failure)

    def _cut(self, job: Job, generation: Generation, failure: Failure) -> None:
        self._step_order.abort_sequence_of(job, generation.source.name, generation.version, failure)
