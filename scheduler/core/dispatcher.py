"""The request path of one generation: admit, batch, hand to an instance, answer.

A job holds its inputs from `submit` until it is refused, or its batch is acknowledged, or the
worker that ran it has exited. It is answered exactly once, which may be earlier.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from msgspec import Struct, structs

from shoal.config.model import ModelOptions, ModelSpec
from shoal.errors import quote, shared_message
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, SequenceState
from shoal.ipc.messages.inference import SEQUENCE_START, Infer, RequestDetails
from shoal.ipc.reports.models import FailureCause, Refusal, Statistics
from shoal.log.records import Subject
from shoal.scheduler.core.agenda import SECOND_NS, Alarm
from shoal.scheduler.core.answers import CANCELLED, Answers, cannot_take
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.queue_space import Usage
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.gates.ordering import Ordering
    from shoal.scheduler.core.instance import Instance

# Clients match on Triton's words, so these errors begin with them.
EXPIRED: Final = "Request timeout expired in the queue"
QUEUE_FULL: Final = "Exceeds maximum queue size: its queue is full"
UNBATCHED_NS: Final = 10 * SECOND_NS  # How long requests run singly after the last failure.
MAX_EVICTIONS: Final = 2  # The fault may be a request's doing after all.


class Batch(Struct):
    jobs: list[Job]
    started_ns: int
    rescheduled: bool = False  # Whether all of its jobs have run before.
    blameless: bool = False  # Whether it was lost to a fault of its device.


class Dispatcher(ABC):
    """How jobs wait is left to subclasses. What is said of sequences means nothing without them."""

    def __init__(
        self, label: str, spec: ModelSpec, statistics: Statistics, services: Services
    ) -> None:
        self.spec = spec
        self.crew: dict[Instance, None] = {}  # Those whose workers have loaded, until they exit.
        self.idle: deque[Instance] = deque()
        self.options = ModelOptions()
        self.unavailable_reason = ""  # While this is set, requests are refused with it.
        self.on_advance: Callable[[], None] | None = None
        self.bind: Callable[[Job], None] | None = None  # Set if its model makes calls.
        self.answers = Answers(statistics, services)
        self.ordering: Ordering | None = None
        self.replaced = False
        self.active_ns = 0  # When an instance last finished something.
        self._hurried = False
        self._unbatched = False  # Whether requests run singly, after a batch that failed.
        self._unbatched_until_ns = 0
        self._batching_alarm = Alarm(self._resume_batching)
        self._label = label
        self._statistics = statistics
        self._tickets = services.tickets
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox
        self._space = services.queue_space
        self._space.occupants[self] = None

    @property
    @abstractmethod
    def pending(self) -> int: ...

    @property
    def has_sequences(self) -> bool:
        return False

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
    def usage(self) -> Usage | None: ...

    @abstractmethod
    def refuse_newest(self) -> None:
        """Make room for other models' requests: see `queue_space.py`."""

    @abstractmethod
    def hand_over(self, heir_of: "Callable[[Job], Dispatcher | None]") -> None:
        """Pass on the waiting jobs that another generation can take."""

    @abstractmethod
    def advance(self, now_ns: int) -> None: ...

    @abstractmethod
    def run_rescheduled(self, instance: "Instance") -> None:
        """The instance is between batches, and may have requests to run again."""

    @abstractmethod
    def lose(self, batch: Batch, failure: Failure) -> None:
        """The worker will never acknowledge the batch."""

    @abstractmethod
    def _requeue(self, job: Job) -> None:
        """Have a suspect run first and alone. It was admitted once, so no limit applies."""

    def update(self, options: ModelOptions) -> None:
        self.options = options

    def dispose(self) -> None:
        self._agenda.cancel(self)
        self._agenda.cancel(self._batching_alarm)
        del self._space.occupants[self]

    def joined(self, instance: "Instance") -> None:
        self.crew[instance] = None
        if self._unbatched:  # The time that a replacement took to load does not count.
            self._suspend_batching()

    def given_up(self, instance: "Instance", failure: Failure) -> None:  # noqa: B027
        """Its worker has been sent SIGKILL, and may take long to exit."""

    def left(self, instance: "Instance", failure: Failure) -> None:
        self.crew.pop(instance, None)

    def recall_from(self, instance: "Instance") -> None:  # noqa: B027
        """It must not start the batch that it was sent ahead."""

    def batch_ahead(self, instance: "Instance", started: bool) -> Batch | None:
        """It has ended a batch, and had been sent the next. Return that, if it has started it."""
        return None

    def keeps(self, instance: "Instance") -> bool:
        """Whether it must go on taking batches for its sequences, though it may be retiring."""
        return False

    def host_of(self, job: Job) -> "Instance | None":
        """The instance that a waiting job's sequence is bound to."""
        return None

    def carry(self, message: SequenceState) -> None:
        self._ledger.discard(message.state)

    def cancel(self, job: Job) -> None:
        self.withdraw(job, CANCELLED)

    def refuse(self, job: Job, reason: str, refusal: Refusal) -> None:
        self._end(job, self._refusal(reason), refusal)

    def count_refusal(self) -> None:
        self._statistics.count_refusal(Refusal.MEMORY)

    def hurry(self) -> None:
        """Stop waiting for batches to fill: no more requests are expected."""
        self._hurried = True
        self._agenda.wake(self)

    def complete(self, batch: Batch, done: BatchDone) -> None:
        """The worker has acknowledged the batch."""
        self.active_ns = self._agenda.now_ns
        if done.raised and (first := done.replies[0]) and first.failure:
            failure = first.failure
            if len(batch.jobs) > 1 and not self._may_retry():
                failure = self._log_shared_failure(batch, failure)
            self._retry_or_fail(batch, failure)
            return
        self.answers.finish_batch(batch.jobs, done.replies, batch.started_ns, done)
        rows, inputs = 0, []
        for job in batch.jobs:
            rows += job.infer.rows
            inputs += job.infer.inputs
        self._ledger.release(inputs)
        self.answers.count_batch(rows, done)

    def abandon(self, batch: Batch, failure: Failure) -> None:
        """Answer now, though the worker has not let go of the inputs."""
        self.answers.cut_short(batch.jobs, batch.started_ns, failure)
        for job in batch.jobs:
            self.answers.fail(job, failure, FailureCause.BACKEND)

    def time_out(self, job: Job, failure: Failure) -> None:
        """Answer a stream that stands still, though the model may yet be working on it."""
        self.answers.fail(job, failure, FailureCause.BACKEND)

    def _may_retry(self) -> bool:
        return self.options.allows_retry(self.spec)

    def _log_shared_failure(self, batch: Batch, failure: Failure) -> Failure:
        """Return what to tell the clients. The message itself may quote one client's input."""
        text = (
            f"{self._label}: a batch of {len(batch.jobs)} requests failed: {quote(failure.message)}"
        )
        self._outbox.error(text, Subject(self.spec.name, self._statistics.version))
        return Failure(shared_message(failure.message, len(batch.jobs)), failure.code)

    def _retry_or_fail(self, batch: Batch, failure: Failure) -> None:
        """Only the culprit should fail, so run each request again alone. Alone, none is rerun."""
        self.answers.cut_short(batch.jobs, batch.started_ns, failure)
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
            self.isolate_culprit(len(batch.jobs))
        self._agenda.wake(self)

    def isolate_culprit(self, requests: int) -> None:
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
        self._unbatched, self._unbatched_until_ns = True, self._agenda.now_ns + UNBATCHED_NS
        self._agenda.wake_at(self._batching_alarm, self._unbatched_until_ns)

    def _resume_batching(self, now_ns: int) -> None:
        if now_ns < self._unbatched_until_ns:
            self._agenda.wake_at(self._batching_alarm, self._unbatched_until_ns)
        elif any(instance.working for instance in self.crew):
            self._unbatched = False

    def _refusal(self, reason: str) -> Failure:
        return cannot_take(self._label, reason)

    def _end(self, job: Job, failure: Failure, cause: FailureCause | Refusal) -> None:
        self.answers.fail(job, failure, cause)
        self._ledger.release(job.infer.inputs)


def start_iterating(infer: Infer, spare_id: int | str) -> None:
    """Give a request an id by which an iterative model knows it again when it is rescheduled."""
    details = infer.details or RequestDetails()
    sequence = details.correlation_id or spare_id
    infer.details = structs.replace(details, correlation_id=sequence, flags=SEQUENCE_START)
