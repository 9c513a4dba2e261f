"""The request path of one generation: admit, batch, hand to a worker, answer.

A job holds its inputs from `submit` until it is refused, or its batch is acknowledged, or the
worker that ran it has exited. It is answered exactly once, which may be earlier.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from msgspec import structs

from shoal.config.model import ModelOptions, ModelSpec
from shoal.errors import batch_failure_message, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.inference import SEQUENCE_START, Infer, RequestDetails
from shoal.ipc.reports.models import FailureCause, Refusal, Statistics
from shoal.log.records import Subject
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queues.worker import Batch, SequenceWorker, Worker
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.queue_space import QueueSpace, QueueUsage
from shoal.scheduler.core.requests.reply_sender import CANCELLED, ReplySender, cannot_take
from shoal.scheduler.core.timers import SECOND_NS, Alarm, Timers

# Clients match on Triton's words, so these errors begin with them.
EXPIRED: Final = "Request timeout expired in the queue"
QUEUE_FULL: Final = "Exceeds maximum queue size: its queue is full"
UNBATCHED_NS: Final = 10 * SECOND_NS  # How long requests run singly after the last failure.
MAX_EVICTIONS: Final = 2  # The fault may be a request's doing after all.


class Dispatcher(ABC):
    """Answers, retries and refuses jobs. A subclass decides how they wait, and which run next."""

    def __init__(
        self,
        label: str,
        spec: ModelSpec,
        statistics: Statistics,
        timers: Timers,
        outbox: Outbox,
        ledger: Ledger,
        queue_space: QueueSpace,
        tickets: Iterator[int],
    ) -> None:
        self.spec = spec
        self._workers: dict[Worker, None] = {}  # Those whose workers have loaded, until they exit.
        self._idle: deque[Worker] = deque()
        self.options = ModelOptions()
        self.unavailable_reason: str | None = (
            None  # While this is set, requests are refused with it.
        )
        self._on_advance: Callable[[], None] | None = None
        self._bind: Callable[[Job], None] | None = None  # Set if its model makes calls.
        self.sender = ReplySender(statistics, timers, ledger)
        self.active_ns = 0  # When an instance last finished something.
        self._flushing = False
        self._unbatched = False  # Whether requests run singly, after a batch that failed.
        self._unbatched_until_ns = 0
        self._batching_alarm = Alarm(self._resume_batching)
        self._label = label
        self._statistics = statistics
        self._tickets = tickets
        self._timers = timers
        self._ledger = ledger
        self._outbox = outbox
        self._space = queue_space
        self._space.join(self)

    @property
    @abstractmethod
    def pending(self) -> int: ...

    @abstractmethod
    def submit(self, job: Job, alone: bool = False) -> None: ...

    @abstractmethod
    def admit(self, job: Job) -> None:
        """Queue a job whose inputs are already held."""

    @abstractmethod
    def withdraw(
        self, job: Job, failure: Failure, cause: FailureCause | Refusal = FailureCause.OTHER
    ) -> None: ...

    @abstractmethod
    def refuse_all(self, reason: str) -> None: ...

    @abstractmethod
    def usage(self) -> QueueUsage | None: ...

    @abstractmethod
    def refuse_newest(self) -> None:
        """Make room for other models' requests: see `queue_space.py`."""

    @abstractmethod
    def hand_over(self, successor_for: "Callable[[Job], Dispatcher | None]") -> None:
        """Pass on the waiting jobs that another generation can take."""

    @abstractmethod
    def advance(self, now_ns: int) -> None: ...

    @abstractmethod
    def run_rescheduled(self, worker: Worker) -> None:
        """The worker is between batches, and may have requests to run again."""

    @abstractmethod
    def lose(self, batch: Batch, failure: Failure) -> None:
        """The worker will never acknowledge the batch."""

    @abstractmethod
    def _requeue(self, job: Job) -> None:
        """Have a suspect run first and alone. It was admitted once, so no limit applies."""

    @property
    def has_working_worker(self) -> bool:
        return any(worker.working for worker in self._workers)

    def set_unavailable(self, reason: str | None) -> None:
        self.unavailable_reason = reason

    def report_changes_to(self, callback: Callable[[], None] | None) -> None:
        self._on_advance = callback

    def bind_jobs_with(self, bind: Callable[[Job], None]) -> None:
        self._bind = bind

    def note_activity(self) -> None:
        self.active_ns = self._timers.now_ns

    def update(self, options: ModelOptions) -> None:
        self.options = options

    def dispose(self) -> None:
        self._timers.cancel(self)
        self._timers.cancel(self._batching_alarm)
        self._space.leave(self)

    def joined(self, worker: SequenceWorker) -> None:
        self._workers[worker] = None
        if self._unbatched:  # The time that a replacement took to load does not count.
            self._suspend_batching()

    def worker_between_batches(self, worker: Worker, takes_new_jobs: bool) -> None:
        if takes_new_jobs:
            self._idle.append(worker)
        if self.pending or self._on_advance:
            self._timers.wake(self)

    def worker_unavailable(self, worker: Worker) -> None:
        """Take it off the list of idle workers, if it is there."""
        if worker in self._idle:
            self._idle.remove(worker)

    def left(self, worker: Worker, failure: Failure) -> None:
        self._workers.pop(worker, None)

    def cancel(self, job: Job) -> None:
        self.withdraw(job, CANCELLED)

    def refuse(self, job: Job, reason: str, refusal: Refusal) -> None:
        self._end(job, self._refusal(reason), refusal)

    def flush(self) -> None:
        """Stop waiting for batches to fill: no more requests are expected."""
        self._flushing = True
        self._timers.wake(self)

    def complete(self, batch: Batch, done: BatchDone) -> None:
        """The worker has acknowledged the batch."""
        self.active_ns = self._timers.now_ns
        if done.raised and (first := done.replies[0]) and first.failure:
            failure = first.failure
            if len(batch.jobs) > 1 and not self._may_retry():
                failure = self._log_shared_failure(batch, failure)
            self._retry_or_fail(batch, failure)
            return
        self.sender.finish_batch(batch.jobs, done.replies, batch.started_ns, done)
        rows, inputs = 0, []
        for job in batch.jobs:
            rows += job.infer.rows
            inputs += job.infer.inputs
        self._ledger.release(inputs)
        self.sender.count_batch(rows, done)

    def abandon(self, batch: Batch, failure: Failure) -> None:
        """Answer now, though the worker has not let go of the inputs."""
        self.sender.cut_short(batch.jobs, batch.started_ns, failure)
        for job in batch.jobs:
            self.sender.fail(job, failure, FailureCause.BACKEND)

    def time_out(self, job: Job, failure: Failure) -> None:
        """Answer a stream that stands still, though the model may yet be working on it."""
        self.sender.fail(job, failure, FailureCause.BACKEND)

    def _may_retry(self) -> bool:
        return self.options.allows_retry(self.spec)

    def _log_shared_failure(self, batch: Batch, failure: Failure) -> Failure:
        """Return what to tell the clients. The message itself may quote one client's input."""
        text = (
            f"{self._label}: a batch of {len(batch.jobs)} requests failed: {quote(failure.message)}"
        )
        self._outbox.error(text, Subject(self.spec.name, self._statistics.version))
        return Failure(batch_failure_message(failure.message, len(batch.jobs)), failure.code)

    def _retry_or_fail(self, batch: Batch, failure: Failure) -> None:
        """Only the culprit should fail, so run each request again alone. Alone, none is rerun."""
        self.sender.cut_short(batch.jobs, batch.started_ns, failure)
        retried = 0
        for job in batch.jobs:
            job.evictions += batch.blameless
            retry = job.evictions <= MAX_EVICTIONS if batch.blameless else len(batch.jobs) > 1
            if retry and self._may_retry() and not (job.cancelled or job.begun or job.answered):
                retried += 1
                job.suspect, job.runner = True, None
                self._requeue(job)
            else:
                self._end(job, failure, FailureCause.BACKEND)
        if retried:
            text = f"{self._label}: running {retried} requests again, singly"
            self._outbox.warning(text, Subject(self.spec.name, self._statistics.version))
        elif not batch.blameless:
            self.run_singly_after_failure(len(batch.jobs))
        self._timers.wake(self)

    def run_singly_after_failure(self, requests: int) -> None:
        """A batch has failed as a whole. Its clients will try again, so keep their requests apart.

        A request that fails alone meanwhile prolongs that, since it too may be sent again.
        """
        if not (self._unbatched or requests > 1):
            return
        if not self._unbatched:
            text = (
                f"{self._label}: after a failed batch, requests run singly "
                f"until none has failed for {UNBATCHED_NS // SECOND_NS} s"
            )
            self._outbox.warning(text, Subject(self.spec.name, self._statistics.version))
        self._suspend_batching()

    def _suspend_batching(self) -> None:
        self._unbatched, self._unbatched_until_ns = True, self._timers.now_ns + UNBATCHED_NS
        self._timers.wake_at(self._batching_alarm, self._unbatched_until_ns)

    def _resume_batching(self, now_ns: int) -> None:
        if now_ns < self._unbatched_until_ns:
            self._timers.wake_at(self._batching_alarm, self._unbatched_until_ns)
        elif self.has_working_worker:
            self._unbatched = False

    def _refusal(self, reason: str) -> Failure:
        return cannot_take(self._label, reason)

    def _end(self, job: Job, failure: Failure, cause: FailureCause | Refusal) -> None:
        self.sender.fail(job, failure, cause)
        self._ledger.release(job.infer.inputs)


def start_iterating(infer: Infer, spare_id: int | str) -> None:
    """Give a request an id by which an iterative model knows it again when it is rescheduled."""
    details = infer.details or RequestDetails()
    sequence = details.correlation_id or spare_id
    infer.details = structs.replace(details, correlation_id=sequence, flags=SEQUENCE_START)
