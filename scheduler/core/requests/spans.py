"""Times the jobs of a traced request, and reports each to the frontend that sampled it."""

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

MAX_TEXT: Final = 1024  # Characters of a request's id or of an error.
UNRUN: Final = BatchDone(
    []
)  # The times of a job that the scheduler fails. Whoever ran it calls `ran`.


class JobSpan:
    """Of one job. Making it gives the job's request a context of its own, for the model to see."""

    def __init__(self, job: Job, parent: TraceContext, role: Role, tracer: "JobTracer") -> None:
        self._parent = parent.number
        self._context = replace(parent, number=tracer.next_number())
        self._role = role
        self._tracer = tracer
        self._attempts: list[Attempt] = []
        job.infer.details = replace(job.infer.details or RequestDetails(), trace=self._context)

    def child(self, job: Job) -> "JobSpan":
        return JobSpan(job, self._context, "step", self._tracer)

    def ran(
        self,
        job: Job,
        started_ns: int,
        requests: int,
        failure: Failure | None,
        times: BatchDone | None = None,
    ) -> None:
        """Note the job's stay in a worker, which ends now. An ensemble's job has none."""
        if job.answered or job.runner is None or job.runner.instance_name is None:
            return
        attempt = Attempt(started_ns, self._tracer.now_ns, job.runner.instance_name, requests)
        if times is not None:
            attempt.input_ns, attempt.output_ns = times.input_ns, times.output_ns
        if failure is not None:
            attempt.error = failure.message[:MAX_TEXT]
        self._attempts.append(attempt)

    def finish(
        self,
        job: Job,
        owner: Statistics,
        reply: Reply,
        started_ns: int,
        times: BatchDone,
        failed: bool,
    ) -> None:
        """The arguments are those of `Answers.finish`."""
        if times is not UNRUN:
            self.ran(job, started_ns, len(times.replies), reply.failure, times)
        error = ""
        if reply.failure is not None:
            error = reply.failure.message or "it failed"
        elif failed:
            error = "the request was cancelled" if job.cancelled else "a response was an error"
        self.end(job, owner, error)

    def end(self, job: Job, owner: Statistics, error: str, cache_hit: bool = False) -> None:
        """Call it before the last reply is delivered, so that the frontend has this by then."""
        context, details = self._context, job.infer.details
        timing = Timing(
            context,
            self._parent,
            "piece" if job.piece else self._role,
            owner.model,
            owner.version,
            details.id[:MAX_TEXT] if details else "",
            job.infer.rows,
            job.arrived_ns,
            self._tracer.now_ns,
            self._attempts,
            job.runner is None and not cache_hit,
            job.piece,
            cache_hit,
            error[:MAX_TEXT],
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
