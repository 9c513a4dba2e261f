"""The one place where a job gets its last reply, and is counted in its model's statistics."""

from bisect import bisect_left
from typing import Final

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.inference import Reply
from shoal.ipc.reports.histograms import BOUNDS_NS
from shoal.ipc.reports.models import (
    ComputeTimes,
    FailureCause,
    Latencies,
    Refusal,
    Statistics,
    SummaryKind,
)
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.requests import latencies
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.spans import NOT_RUN
from shoal.scheduler.core.timers import Timers

CANCELLED: Final = Failure("the request was cancelled", Code.CANCELLED)


class ReplySender:
    """Delivers and counts the last replies of one model version's jobs.

    A job is answered only once. A timeout may answer a job that is still running, and the reply
    that the worker sends afterwards is then dropped.
    """

    def __init__(self, statistics: Statistics, timers: Timers, ledger: Ledger) -> None:
        self.version = statistics.version
        self._statistics = statistics
        self._timers = timers
        self._ledger = ledger

    def finish(
        self,
        job: Job,
        reply: Reply,
        started_ns: int,
        times: BatchDone,
        failed: FailureCause | None = None,
    ) -> None:
        """Deliver one job's last reply. The arguments are those of `finish_batch`."""
        self.finish_batch([job], [reply], started_ns, times, failed)

    def finish_batch(
        self,
        jobs: list[Job],
        replies: list[Reply | None],
        started_ns: int,
        times: BatchDone,
        failed: FailureCause | None = None,
    ) -> None:
        """Deliver and count the last replies of jobs that began to run at `started_ns`.

        A reply of None means that the job goes on as a stream. `times` has the worker's timings. If
        `failed` is given, the jobs count as failures whatever their replies say.
        """
        statistics = self._statistics
        # Neighbouring jobs that arrived at the same moment took the same time. Counting them
        # together saves work on each request.
        arrived_ns = successes = 0
        for index, job in enumerate(jobs):
            if (reply := replies[index]) is None:
                continue
            if job.answered:
                self._ledger.discard(reply.outputs)
                continue
            if job.span is not None:
                job.span.finish(job, statistics, reply, started_ns, times, failed is not None)
            job.answered = True
            job.client.deliver(job, reply)
            if job.piece:  # A split request is counted once, as a whole.
                continue
            if failed is not None or reply.failure is not None:
                self._count_failure(job, failed or FailureCause.BACKEND)
                continue
            if successes and job.arrived_ns != arrived_ns:
                self._count_successes(successes, arrived_ns, started_ns, times)
                successes = 0
            arrived_ns = job.arrived_ns
            successes += 1
            statistics.rows += job.infer.rows
            if statistics.latencies is not None:
                self._observe(statistics.latencies, job, started_ns - arrived_ns, times)
        if successes:
            self._count_successes(successes, arrived_ns, started_ns, times)

    def count_first_response(self, job: Job) -> None:
        job.first_response_timed = True
        if (metrics := self._statistics.latencies) is not None:
            latencies.observe_first_response(metrics, self._timers.now_ns - job.arrived_ns)

    def fail(self, job: Job, failure: Failure, cause: FailureCause | Refusal) -> None:
        """Answer the job with an error. A `Refusal` as the cause counts it as rejected."""
        if isinstance(cause, Refusal):
            job.refusal, cause = cause, FailureCause.REJECTED
        self.finish(job, Reply(job.infer.id, [], failure=failure), 0, NOT_RUN, cause)

    def trace_failed_attempt(self, jobs: list[Job], started_ns: int, failure: Failure) -> None:
        """Record in the jobs' traces that their worker failed. The jobs are not answered here."""
        for job in jobs:
            if job.span is not None:
                job.span.record_attempt(job, started_ns, len(jobs), failure)

    def hit(self, job: Job, reply: Reply) -> None:
        """Answer the job from the response cache.

        The core has no clock to time the look-up with. So the time that the sender of the request
        took to hash its inputs is counted as the request's time.
        """
        if job.span is not None:
            job.span.end(job, self._statistics, "", cache_hit=True)
        job.answered = job.from_cache = True
        job.client.deliver(job, reply)
        statistics = self._statistics
        statistics.last_request_ns = job.arrived_ns
        statistics.cache_hits += 1
        statistics.cache_hit_ns += job.infer.hashing_ns
        statistics.request_ns += job.infer.hashing_ns
        statistics.request_times[bisect_left(BOUNDS_NS, job.infer.hashing_ns)] += 1
        if (metrics := statistics.latencies) is not None:
            now_ns, hit_ns = self._timers.now_ns, job.infer.hashing_ns
            latencies.observe_first_response(metrics, hit_ns)
            latencies.observe(
                metrics, now_ns, (SummaryKind.REQUEST, hit_ns), (SummaryKind.CACHE_HIT, hit_ns)
            )

    def count_miss(self, job: Job) -> None:
        self._statistics.cache_misses += 1
        self._statistics.cache_miss_ns += job.infer.hashing_ns
        if (metrics := self._statistics.latencies) is not None:
            miss = SummaryKind.CACHE_MISS, job.infer.hashing_ns
            latencies.observe(metrics, self._timers.now_ns, miss)

    def count_batch(self, rows: int, times: BatchDone) -> None:
        """Count one execution of a batch with this many rows."""
        total = self._statistics.batches.get(rows)
        if total is None:
            total = self._statistics.batches[rows] = ComputeTimes()
        _add(total, times, 1)

    def _count_successes(
        self, count: int, arrived_ns: int, started_ns: int, times: BatchDone
    ) -> None:
        statistics = self._statistics
        total_ns, queue_ns = self._timers.now_ns - arrived_ns, started_ns - arrived_ns
        statistics.request_ns += count * total_ns
        statistics.request_times[bisect_left(BOUNDS_NS, total_ns)] += count
        statistics.queue_ns += count * queue_ns
        statistics.queue_times[bisect_left(BOUNDS_NS, queue_ns)] += count
        _add(statistics.successes, times, count)

    def _count_failure(self, job: Job, cause: FailureCause) -> None:
        statistics = self._statistics
        statistics.failure_ns += self._timers.now_ns - job.arrived_ns
        if job.cancelled:
            statistics.failures[FailureCause.CANCELED] += 1
        elif job.refusal is not None:
            statistics.count_refusal(job.refusal)
        else:
            statistics.failures[cause] += 1
            statistics.unversioned_failures += (
                cause is FailureCause.BACKEND and not job.infer.names_version
            )

    def _observe(self, metrics: Latencies, job: Job, queue_ns: int, times: BatchDone) -> None:
        if not job.first_response_timed:
            self.count_first_response(job)
        now_ns = self._timers.now_ns
        latencies.observe(
            metrics,
            now_ns,
            (SummaryKind.REQUEST, now_ns - job.arrived_ns),
            (SummaryKind.QUEUE, queue_ns),
            (SummaryKind.INPUT, times.input_ns),
            (SummaryKind.INFER, times.infer_ns),
            (SummaryKind.OUTPUT, times.output_ns),
        )


def cannot_take(label: str, reason: str) -> Failure:
    """The error for a refused request. `label` names the model version."""
    return Failure(f"{label} cannot take the request: {reason}", Code.UNAVAILABLE)


def as_batch_times(duration_ns: int) -> BatchDone:
    """Timings for work that was not one batch in one worker, such as a stream or an ensemble."""
    return BatchDone([], infer_ns=duration_ns)


def _add(total: ComputeTimes, times: BatchDone, count: int) -> None:
    total.count += count
    total.input_ns += count * times.input_ns
    total.infer_ns += count * times.infer_ns
    total.output_ns += count * times.output_ns
