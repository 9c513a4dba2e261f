"""Times the jobs of a traced request, and reports each to the frontend that chose to trace it.

The frontend turns those timings into spans, and exports them.
"""

from itertools import count
from typing import Final

from msgspec.structs import replace

from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.inference import JobTimed, Reply, RequestDetails
from shoal.ipc.reports.models import Statistics
from shoal.ipc.reports.traces import Attempt, Role, Timing, TraceContext
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.timers import Timers

MAX_TEXT_CHARACTERS: Final = 1024  # In a trace, a request's id and an error are cut to this length.
# Stands for the timings of a job that the scheduler fails, and no worker has answered. If a worker
# did have the job, the caller records that separately, with `JobSpan.record_attempt`.
NOT_RUN: Final = BatchDone([])


class JobSpan:
    """Collects the timings of one traced job, with an `Attempt` for each time that a worker ran it.

    Making one gives the job's request a trace context of its own, which the model can read.
    """

    def __init__(self, job: Job, parent: TraceContext, role: Role, tracer: "JobTracer") -> None:
        self._parent = parent.number
        self._context = replace(parent, number=tracer.next_number())
        self._role = role
        self._tracer = tracer
        self._attempts: list[Attempt] = []
        job.infer.details = replace(job.infer.details or RequestDetails(), trace=self._context)

    def child(self, job: Job) -> "JobSpan":
        """Begin the span of a step or a piece of this span's job."""
        return JobSpan(job, self._context, "step", self._tracer)

    def record_attempt(
        self,
        job: Job,
        started_ns: int,
        requests: int,
        failure: Failure | None,
        times: BatchDone | None = None,
    ) -> None:
        """Record an attempt that ends now, in a batch of `requests`, if a worker had the job."""
        if job.answered or job.runner is None or job.runner.instance_name is None:
            return
        attempt = Attempt(started_ns, self._tracer.now_ns, job.runner.instance_name, requests)
        if times is not None:
            attempt.input_ns, attempt.output_ns = times.input_ns, times.output_ns
        if failure is not None:
            attempt.error = failure.message[:MAX_TEXT_CHARACTERS]
        self._attempts.append(attempt)

    def finish(
        self,
        job: Job,
        statistics: Statistics,
        reply: Reply,
        started_ns: int,
        times: BatchDone,
        failed: bool,
    ) -> None:
        """Record the last attempt and end the span. `statistics` names the model version."""
        if times is not NOT_RUN:
            self.record_attempt(job, started_ns, len(times.replies), reply.failure, times)
        error = ""
        if reply.failure is not None:
            error = reply.failure.message or "it failed"
        elif failed:
            error = "the request was cancelled" if job.cancelled else "a response was an error"
        self.end(job, statistics, error)

    def end(self, job: Job, statistics: Statistics, error: str, cache_hit: bool = False) -> None:
        """Report the span. Call this first, so that the job's last reply cannot overtake it."""
        context, details = self._context, job.infer.details
        timing = Timing(
            context,
            self._parent,
            "piece" if job.piece else self._role,
            statistics.model,
            statistics.version,
            details.id[:MAX_TEXT_CHARACTERS] if details else "",
            job.infer.rows,
            job.arrived_ns,
            self._tracer.now_ns,
            self._attempts,
            job.runner is None and not cache_hit,
            job.piece,
            cache_hit,
            error[:MAX_TEXT_CHARACTERS],
        )
        self._tracer.report(timing)


class JobTracer:
    """Begins the spans of traced jobs, and sends their timings to the frontends."""

    def __init__(self, timers: Timers, outbox: Outbox, peers: PeerTable) -> None:
        self._timers = timers
        self._outbox = outbox
        self._peers = peers
        self._numbers = count(1)

    @property
    def now_ns(self) -> int:
        return self._timers.now_ns

    def begin(self, job: Job, parent: TraceContext, role: Role) -> None:
        job.span = JobSpan(job, parent, role, self)

    def next_number(self) -> int:
        return next(self._numbers)

    def report(self, timing: Timing) -> None:
        if timing.context.frontend in self._peers:
            self._outbox.send(timing.context.frontend, JobTimed(timing))
