"""The one place where a job gets its last reply, and is counted."""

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
from shoal.scheduler.core.requests.spans import UNRUN
from shoal.scheduler.core.timers import Timers

CANCELLED: Final = Failure("the request was cancelled", Code.CANCELLED)


class ReplySender:
    """Only a job's first last reply is delivered: any later one was overtaken by a timeout."""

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
        """`failed` counts it as a failure whatever its last reply says."""
        self.finish_batch([job], [reply], started_ns, times, failed)

    def finish_batch(
        self,
        jobs: list[Job],
        replies: list[Reply | None],
        started_ns: int,
        times: BatchDone,
        failed: FailureCause | None = None,
    ) -> None:
        """Jobs that arrived in one turn took the same time, and so are counted together."""
        statistics = self._statistics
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
            if job.piece:  # Its request is counted once, as a whole.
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
        job.timed = True
        if (optional := self._statistics.latencies) is not None:
            latencies.observe_first_response(optional, self._timers.now_ns - job.arrived_ns)

    def fail(self, job: Job, failure: Failure, cause: FailureCause | Refusal) -> None:
        if isinstance(cause, Refusal):
            job.refusal, cause = cause, FailureCause.REJECTED
        self.finish(job, Reply(job.infer.id, [], failure=failure), 0, UNRUN, cause)

    def cut_short(self, jobs: list[Job], started_ns: int, failure: Failure) -> None:
        """For traces: the worker that had these jobs will not answer them."""
        for job in jobs:
            if job.span is not None:
                job.span.ran(job, started_ns, len(jobs), failure)

    def hit(self, job: Job, reply: Reply) -> None:
        """The core has no clock, so a look-up counts as what hashing the inputs took."""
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
        if (optional := statistics.latencies) is not None:
            now_ns, hit_ns = self._timers.now_ns, job.infer.hashing_ns
            latencies.observe_first_response(optional, hit_ns)
            latencies.observe(
                optional, now_ns, (SummaryKind.REQUEST, hit_ns), (SummaryKind.CACHE_HIT, hit_ns)
            )

    def count_miss(self, job: Job) -> None:
        self._statistics.cache_misses += 1
        self._statistics.cache_miss_ns += job.infer.hashing_ns
        if (optional := self._statistics.latencies) is not None:
            miss = SummaryKind.CACHE_MISS, job.infer.hashing_ns
            latencies.observe(optional, self._timers.now_ns, miss)

    def count_batch(self, rows: int, times: BatchDone) -> None:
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
            statistics.unpinned_failures += cause is FailureCause.BACKEND and not job.infer.pinned

    def _observe(self, optional: Latencies, job: Job, queue_ns: int, times: BatchDone) -> None:
        if not job.timed:
            self.count_first_response(job)
        now_ns = self._timers.now_ns
        latencies.observe(
            optional,
            now_ns,
            (SummaryKind.REQUEST, now_ns - job.arrived_ns),
            (SummaryKind.QUEUE, queue_ns),
            (SummaryKind.INPUT, times.input_ns),
            (SummaryKind.INFER, times.infer_ns),
            (SummaryKind.OUTPUT, times.output_ns),
        )


def cannot_take(label: str, reason: str) -> Failure:
    return Failure(f"{label} cannot take the request: {reason}", Code.UNAVAILABLE)


def spent(duration_ns: int) -> BatchDone:
    """The times of work that was not one batch in one worker."""
    return BatchDone([], infer_ns=duration_ns)


def _add(total: ComputeTimes, times: BatchDone, count: int) -> None:
    total.count += count
    total.input_ns += count * times.input_ns
    total.infer_ns += count * times.infer_ns
    total.output_ns += count * times.output_ns
