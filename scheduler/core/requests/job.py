"""A request, from the moment that the scheduler has it until its inputs are released."""

from collections.abc import Hashable
from typing import Final, Protocol

from msgspec import Struct

from shoal.errors import quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.inference import Infer, Reply
from shoal.ipc.reports.models import Refusal, Statistics
from shoal.scheduler.core.timers import NEVER

NO_TURN: Final = -1


class JobClient(Protocol):
    def deliver(self, job: "Job", reply: Reply) -> None:
        """Take a reply, and with it the duty to have its outputs freed."""


class JobSink(Protocol):
    def submit(self, job: "Job", alone: bool = False) -> None:
        """Take a job that was checked against the model's spec, and hold its inputs.

        `alone` says that no other came with it.
        """


class JobQueue(Protocol):
    def cancel(self, job: "Job") -> None: ...


class JobRunner(Protocol):
    """What has a job once it has left its queue: a worker, an ensemble's flow or a split."""

    @property
    def instance_name(self) -> str | None:
        """None unless it is a worker."""

    def cancel(self, job: "Job") -> None: ...

    def credit(self, job: "Job", size_bytes: int) -> None: ...


class ResponsePlace(Protocol):
    def leave(self) -> None: ...


class RouteTable(Struct, eq=False):
    """Stands for where each model's requests went at one moment: see `routing/tables.py`."""

    number: int  # Later tables have higher numbers.


class JobTrace(Protocol):
    """Records the timings of a traced job. `spans.JobSpan` implements and explains it."""

    def child(self, job: "Job") -> "JobTrace": ...

    def ran(self, job: "Job", started_ns: int, requests: int, failure: Failure | None) -> None: ...

    def finish(
        self,
        job: "Job",
        owner: Statistics,
        reply: Reply,
        started_ns: int,
        times: BatchDone,
        failed: bool,
    ) -> None: ...

    def end(self, job: "Job", owner: Statistics, error: str, cache_hit: bool = False) -> None: ...


class Job(Struct, eq=False):
    infer: Infer
    client: JobClient
    arrived_ns: int
    table: RouteTable | None = None  # That of the client's request that it is part of.
    turn: int = NO_TURN  # Likewise. It picks the version of each model that has a canary.
    nested: bool = False  # Whether it is a step or a call, or a piece of one.
    called: bool = False  # Whether a model asked for it, or for the request that it is part of.
    age_ns: int = 0  # How long that request had been in the server when this arrived.
    deadline_ns: int = NEVER  # Under a backlog, it is refused if it cannot finish by then.
    piece: int = 0  # Its number, from 1, if it is a piece of a request that was split.
    admitted: bool = False  # If so, it is part of a later piece: no limit or deadline applies.
    queue: JobQueue | None = None  # Where it waits, while it does.
    runner: JobRunner | None = None  # Who has it after that.
    place: ResponsePlace | None = None  # Its place in the order of responses, while it has one.
    lane: Hashable = None
    route_key: Hashable = None  # If its model makes calls: where they would go.
    rank: int = 0
    cancelled: bool = False
    suspect: bool = False  # Whether it was in a batch that failed.
    evictions: int = 0  # How often its worker was stopped for a device's fault.
    begun: bool = False  # Whether it has had a response, or been rescheduled.
    answered: bool = False  # Whether it has had its last.
    from_cache: bool = False
    timed: bool = False  # Whether the time to its first has been counted.
    refusal: Refusal | None = None  # Why it was turned away, if it was.
    span: JobTrace | None = None  # If it is being traced.

    @property
    def priority(self) -> int:
        return self.infer.details.priority if self.infer.details else 0

    @property
    def timeout_ns(self) -> int:
        """When the client's own `timeout` is up."""
        details = self.infer.details
        if details is None or not details.timeout_us:
            return NEVER
        return min(self.arrived_ns - self.age_ns + details.timeout_us * 1000, NEVER)

    def child(self, infer: Infer, client: JobClient, now_ns: int) -> "Job":
        """A step or a piece of it, which has only the time that is left."""
        age_ns = self.age_ns + now_ns - self.arrived_ns
        child = Job(
            infer,
            client,
            now_ns,
            self.table,
            self.turn,
            True,
            self.called,
            age_ns,
            self.deadline_ns,
        )
        child.admitted = self.admitted
        if self.span is not None:
            child.span = self.span.child(child)
        return child

    def aim_within(self, target_ns: int) -> None:
        if target_ns:
            self.deadline_ns = min(self.deadline_ns, self.arrived_ns + target_ns)

    def cancel(self) -> None:
        """Drop the job if it is waiting. Otherwise the model is told, and it is not run again."""
        if self.place is not None:
            self.place.leave()
        if self.cancelled or self.answered:
            return
        self.cancelled = True
        if holder := self.queue or self.runner:
            holder.cancel(self)

    def credit(self, size_bytes: int) -> None:
        if self.runner is not None and not self.answered:
            self.runner.credit(self, size_bytes)

    @property
    def request_id(self) -> str:
        return self.infer.details.id if self.infer.details else ""

    @property
    def label(self) -> str:
        details = self.infer.details
        return quote(details.id) if details and details.id else "(no id)"
