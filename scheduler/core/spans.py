"""Times the jobs of a traced request, and reports each to the frontend that sampled it."""

from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.inference import JobTimed, Reply, RequestDetails
from shoal.ipc.reports.models import Statistics
from shoal.ipc.reports.traces import Attempt, Role, Timing, TraceContext

if TYPE_CHECKING:
    from shoal.scheduler.core.job import Job
    from shoal.scheduler.core.services import Services

MAX_TEXT: Final = 1024  # Characters of a request's id or of an error.
UNRUN: Final = BatchDone(
    []
)  # The times of a job that the scheduler fails. Whoever ran it calls `ran`.


class Span:
    """Of one job. Making it gives the job's request a context of its own, for the model to see."""

    def __init__(self, job: "Job", parent: TraceContext, role: Role, services: "Services") -> None:
        self._parent = parent.number
        self._context = replace(parent, number=next(services.span_numbers))
        self._role = role
        self._services = services
        self._attempts: list[Attempt] = []
        job.infer.details = replace(job.infer.details or RequestDetails(), trace=self._context)

    def child(self, job: "Job") -> "Span":
        return Span(job, self._context, "step", self._services)

    def ran(
        self,
        job: "Job",
        started_ns: int,
        requests: int,
        failure: Failure | None,
        times: BatchDone | None = None,
    ) -> None:
        """Note the job's stay in a worker, which ends now. An ensemble's job has none."""
        if job.answered or (instance := getattr(job.runner, "instance", None)) is None:
            return
        attempt = Attempt(started_ns, self._services.agenda.now_ns, instance.spec.name, requests)
        if times is not None:
            attempt.input_ns, attempt.output_ns = times.input_ns, times.output_ns
        if failure is not None:
            attempt.error = failure.message[:MAX_TEXT]
        self._attempts.append(attempt)

    def finish(
        self,
        job: "Job",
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

    def end(self, job: "Job", owner: Statistics, error: str, cache_hit: bool = False) -> None:
        """Call it before the last reply is delivered, so that the frontend has this by then."""
        services, context, details = self._services, self._context, job.infer.details
        if context.frontend not in services.peers:
            return
        timing = Timing(
            context,
            self._parent,
            "piece" if job.piece else self._role,
            owner.model,
            owner.version,
            details.id[:MAX_TEXT] if details else "",
            job.infer.rows,
            job.arrived_ns,
            services.agenda.now_ns,
            self._attempts,
            job.runner is None and not cache_hit,
            job.piece,
            cache_hit,
            error[:MAX_TEXT],
        )
        services.outbox.send(context.frontend, JobTimed(timing))
