"""The request path of one generation: admit, batch, hand to an instance, answer.

A job holds its inputs from `submit` until it is refused, or its batch is acknowledged, or the
worker that ran it has exited. It is answered exactly once, which may be earlier.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct, structs

from shoal.config.errors import Code
from shoal.config.model import ModelSpec
from shoal.ipc.messages import SEQUENCE_START, Details, Done, Failure, Infer
from shoal.ipc.reports import Cause, Statistics
from shoal.scheduler.core.agenda import NEVER
from shoal.scheduler.core.answers import CANCELLED, Answers
from shoal.scheduler.core.backlog import Backlog
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services


class Batch(Struct):
    jobs: list[Job]
    started_ns: int
    rescheduled: bool = False


class Taker(Protocol):
    def run(self, batch: Batch) -> None: ...


class Dispatcher:
    def __init__(
        self, label: str, spec: ModelSpec, statistics: Statistics, services: Services
    ) -> None:
        self.idle: deque[Taker] = deque()
        self.backlog = Backlog(spec, services.limits, self)
        self.retry = True
        self.trouble = ""  # While this is set, requests are refused with it.
        self.on_advance: Callable[[], None] | None = None
        self._hurried = False
        self._delays = spec.batching is not None and spec.batching.max_delay_ns > 0
        self._iterative = spec.iterative
        self._label = label
        self.answers = Answers(statistics, services)
        self._statistics = statistics
        self._tickets = services.tickets
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox

    def submit(self, job: Job, alone: bool = False) -> None:
        self._ledger.hold(job.infer.inputs)
        job.infer.ticket = next(self._tickets)
        if self._iterative:
            _start_sequence(job.infer)
        self._statistics.last_request_ns = job.arrived_ns
        # Under light load there is nothing to wait for or to batch with, so skip the queue.
        if alone and self.idle and not (self._delays or self.backlog.count or self.trouble):
            self.idle.popleft().run(Batch([job], job.arrived_ns))
        else:
            self.admit(job)

    def admit(self, job: Job) -> None:
        """Queue a job whose inputs are already held."""
        refusal = self.trouble or self.backlog.refusal(job)
        if refusal and self.idle and not self.trouble:
            self.advance(self._agenda.now_ns)  # What an idle instance can take does not count.
            refusal = self.backlog.refusal(job)
        if refusal:
            self.refuse(job, refusal)
        else:
            self.backlog.add(job)
            self._agenda.wake(self)

    def cancel(self, job: Job) -> None:
        self.withdraw(job, CANCELLED)

    def withdraw(self, job: Job, failure: Failure) -> None:
        self.backlog.remove(job)
        self._end(job, failure, Cause.OTHER)
        self._agenda.wake(self)

    def refuse(self, job: Job, reason: str) -> None:
        failure = Failure(f"{self._label} cannot take the request: {reason}", Code.UNAVAILABLE)
        self._end(job, failure, Cause.REJECTED)

    def count_refusal(self) -> None:
        self._statistics.failures[Cause.REJECTED] += 1

    def refuse_all(self, reason: str) -> None:
        for job in self.backlog.jobs():
            self.backlog.remove(job)
            self.refuse(job, reason)
        self._agenda.wake(self)

    def hurry(self) -> None:
        """Stop waiting for batches to fill: no more requests are expected."""
        self._hurried = True
        self._agenda.wake(self)

    def advance(self, now_ns: int) -> None:
        backlog, idle = self.backlog, self.idle
        if backlog.expiry_ns() <= now_ns:
            for job in backlog.take_expired(now_ns):
                self.refuse(job, "its timeout expired in the queue")
        while idle and backlog.count and (jobs := backlog.take(NEVER if self._hurried else now_ns)):
            idle.popleft().run(Batch(jobs, now_ns))
        if backlog.count:
            due_ns = backlog.batch_due_ns() if idle else NEVER
            self._agenda.wake_at(self, min(due_ns, backlog.expiry_ns()))
        if self.on_advance is not None:
            self.on_advance()

    def complete(self, batch: Batch, done: Done) -> None:
        """The worker has acknowledged the batch."""
        if done.raised and (first := done.replies[0]) and first.failure:
            self._retry_or_fail(batch, first.failure)
            return
        rows = 0
        for index, job in enumerate(batch.jobs):
            rows += job.infer.rows
            if (reply := done.replies[index]) is not None:
                self.answers.finish(job, reply, batch.started_ns, done)
            self._ledger.release(job.infer.inputs)
        self.answers.count_batch(rows, done)

    def abandon(self, batch: Batch, failure: Failure) -> None:
        """Answer now, though the worker has not let go of the inputs."""
        for job in batch.jobs:
            self.answers.fail(job, failure, Cause.BACKEND)

    def lose(self, batch: Batch, failure: Failure) -> None:
        """The worker has exited without acknowledging the batch."""
        self._retry_or_fail(batch, failure)

    def _retry_or_fail(self, batch: Batch, failure: Failure) -> None:
        """Only the culprit should fail, so run each request again alone. Alone, none is rerun."""
        retry = self.retry and len(batch.jobs) > 1
        retried = 0
        for job in batch.jobs:
            if retry and not (job.cancelled or job.begun or job.answered):
                retried += 1
                job.suspect, job.runner = True, None
                self.backlog.add(job)  # It was admitted once, so no limit applies.
            else:
                self._end(job, failure, Cause.BACKEND)
        if retried:
            self._outbox.warning(f"{self._label}: running {retried} requests again, singly")
        self._agenda.wake(self)

    def _end(self, job: Job, failure: Failure, cause: Cause) -> None:
        self.answers.fail(job, failure, cause)
        self._ledger.release(job.infer.inputs)


def _start_sequence(infer: Infer) -> None:
    """Give a request an id by which an iterative model knows it again when it is rescheduled."""
    details = infer.details or Details()
    sequence = details.correlation_id or infer.ticket
    infer.details = structs.replace(details, correlation_id=sequence, flags=SEQUENCE_START)
