"""The request path of one generation: admit, batch, hand to an instance, answer.

A job holds its inputs from `submit` until it is refused, or its batch is acknowledged, or the
worker that ran it has exited. It is answered exactly once, which may be earlier.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from shoal.config.errors import Code
from shoal.config.model import ModelSpec
from shoal.ipc.messages import Done, Failure, Reply
from shoal.ipc.reports import Cause, ComputeTimes, Statistics
from shoal.scheduler.core.agenda import NEVER
from shoal.scheduler.core.backlog import Backlog
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services


class Batch(Struct):
    jobs: list[Job]
    started_ns: int
    answered: bool = False  # Given up on, while its worker may still read the inputs.


class Runner(Protocol):
    def run(self, batch: Batch) -> None: ...


class Dispatcher:
    def __init__(
        self, label: str, spec: ModelSpec, statistics: Statistics, services: Services
    ) -> None:
        self.idle: deque[Runner] = deque()
        self.backlog = Backlog(spec, services.limits, self)
        self.retry = True
        self.trouble = ""  # While this is set, requests are refused with it.
        self.on_empty: Callable[[], None] | None = None
        self._hurried = False
        self._label = label
        self._statistics = statistics
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox

    def submit(self, job: Job) -> None:
        self._ledger.hold(job.infer.inputs)
        self._statistics.last_request_ns = job.arrived_ns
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
        self.backlog.remove(job)
        self._end(job, Failure("the request was cancelled", Code.CANCELLED), Cause.CANCELED)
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
        elif self.on_empty is not None:
            self.on_empty()

    def complete(self, batch: Batch, done: Done) -> None:
        """The worker has acknowledged the batch."""
        if batch.answered:
            for job, reply in zip(batch.jobs, done.replies, strict=True):
                self._ledger.discard(reply.outputs)
                self._ledger.release(job.infer.inputs)
        elif done.raised:
            assert done.replies[0].failure is not None
            self._retry_or_fail(batch, done.replies[0].failure)
        else:
            self._answer(batch, done)

    def abandon(self, batch: Batch, failure: Failure) -> None:
        """Answer now, though the worker has not let go of the inputs."""
        if not batch.answered:
            batch.answered = True
            for job in batch.jobs:
                self._fail(job, failure, Cause.BACKEND)

    def lose(self, batch: Batch, how: str) -> None:
        """The worker has exited without acknowledging the batch."""
        if batch.answered:
            for job in batch.jobs:
                self._ledger.release(job.infer.inputs)
        else:
            self._retry_or_fail(batch, Failure(f"the worker of {self._label} {how}"))

    def _answer(self, batch: Batch, done: Done) -> None:
        statistics, release = self._statistics, self._ledger.release
        rows = succeeded = arrived_ns = 0
        for index, job in enumerate(batch.jobs):
            infer, reply = job.infer, done.replies[index]
            rows += infer.rows
            if reply.failure is None:
                succeeded += 1
                arrived_ns += job.arrived_ns
                statistics.rows += infer.rows
            else:
                self._count_failure(job, Cause.BACKEND)
            job.client.deliver(job, reply)
            release(infer.inputs)
        statistics.queue_ns += succeeded * batch.started_ns - arrived_ns
        statistics.request_ns += succeeded * self._agenda.now_ns - arrived_ns
        _add_times(statistics.successes, done, succeeded)
        times = statistics.batches.get(rows)
        if times is None:
            times = statistics.batches[rows] = ComputeTimes()
        _add_times(times, done, 1)

    def _retry_or_fail(self, batch: Batch, failure: Failure) -> None:
        """Only the culprit should fail, so run each request again alone. Alone, none is rerun."""
        retry = self.retry and len(batch.jobs) > 1
        if retry:
            self._outbox.warning(f"{self._label}: running {len(batch.jobs)} requests again, singly")
        for job in batch.jobs:
            if retry and not job.cancelled:
                job.suspect = True
                self.backlog.add(job)  # It was admitted once, so no limit applies.
            else:
                self._end(job, failure, Cause.CANCELED if job.cancelled else Cause.BACKEND)
        self._agenda.wake(self)

    def _end(self, job: Job, failure: Failure, cause: Cause) -> None:
        self._fail(job, failure, cause)
        self._ledger.release(job.infer.inputs)

    def _fail(self, job: Job, failure: Failure, cause: Cause) -> None:
        self._count_failure(job, cause)
        job.client.deliver(job, Reply(job.infer.id, [], failure=failure))

    def _count_failure(self, job: Job, cause: Cause) -> None:
        self._statistics.failures[cause] += 1
        self._statistics.failure_ns += self._agenda.now_ns - job.arrived_ns


def _add_times(times: ComputeTimes, done: Done, count: int) -> None:
    times.count += count
    times.input_ns += count * done.input_ns
    times.infer_ns += count * done.infer_ns
    times.output_ns += count * done.output_ns
