"""The core's stand-ins for those who send requests: what they have in common, and frontends."""

from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.catalog import CatalogSeen, Heartbeat
from shoal.ipc.messages.commands import Ask
from shoal.ipc.messages.frame import Message
from shoal.ipc.messages.inference import (
    SMALL_BYTES,
    Cancel,
    CompareOutputs,
    Infer,
    ModelCall,
    OutputsCompared,
    Refused,
    Reply,
    SequenceRequestLost,
    StreamCredit,
    TensorRef,
    TracedInfer,
    TraceGranted,
)
from shoal.ipc.reports.models import Refusal
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.clock_lag import ClockLag
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.spans import Span
from shoal.scheduler.core.trace_settings import TraceSettings

MAX_MISSED_HEARTBEATS: Final = 3


class Requester:
    def __init__(self, peer: Peer, services: Services) -> None:
        self.jobs: dict[int, Job] = {}
        self._peer = peer
        self._alive = True
        self._services = services
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox
        self._tables = services.tables
        if peer:
            self._tables.requesters[self] = None

    def deliver(self, job: Job, reply: Reply) -> None:
        if reply.final:
            del self.jobs[reply.id]
        if self._alive:
            self._ledger.lend(self._peer, reply.outputs)
            self._outbox.send(self._peer, reply)
        else:
            self._ledger.discard(reply.outputs)

    def exited(self, how: str) -> None:
        self._alive = False
        self._tables.requesters.pop(self, None)
        for job in list(self.jobs.values()):
            job.cancel()

    def _receive_other(self, message: Message) -> None:
        if isinstance(message, Ask):
            self._services.on_ask(self._peer, message)
        elif isinstance(message, Cancel) and (job := self.jobs.get(message.id)):
            job.cancel()
        elif isinstance(message, StreamCredit) and (job := self.jobs.get(message.id)):
            job.credit(message.size_bytes)
        elif isinstance(message, Heartbeat):  # A worker's.
            self._outbox.send(self._peer, message)

    def _turn_away(self, request: Infer | ModelCall, failure: Failure) -> None:
        self._ledger.discard(request.inputs)
        self._outbox.send(self._peer, Reply(request.id, [], failure=failure))


class Frontend(Requester):
    def __init__(
        self,
        peer: Peer,
        services: Services,
        catalog: Catalog,
        tracing: TraceSettings,
        lag: ClockLag,
    ) -> None:
        super().__init__(peer, services)
        self.allocation_error: str | None = None  # Why it can make no segment.
        self._tracing = tracing
        self._lag = lag
        self._unanswered_heartbeats = 0
        self._entrances = services.entrances
        self._diversions = services.diversions
        self._catalog = catalog
        self._comparisons: dict[int, Callable[[OutputsCompared | None], None]] = {}
        catalog.join(peer)

    @property
    def waiting(self) -> bool:
        return any(not job.cancelled for job in self.jobs.values())

    @property
    def responsive(self) -> bool:
        """Whether its loop turns. One that does not has stalled, or is decoding a costly body."""
        return self._unanswered_heartbeats <= MAX_MISSED_HEARTBEATS

    def send_heartbeat(self, counted: bool = True) -> None:
        self._unanswered_heartbeats += counted
        self._outbox.send(self._peer, Heartbeat())

    def receive(self, received: list[Message]) -> None:
        single = len(received) == 1
        for message in received:
            if isinstance(message, Infer):
                alone = single and message.size_bytes <= SMALL_BYTES
                self._services.lightly_loaded = alone and not self.jobs
                if entrance := self._entrances.get(message.generation):
                    job = Job(message, self, self._agenda.now_ns, self._tables.current)
                    self.jobs[message.id] = job
                    if self._diversions.active:
                        self._diversions.submit(job)
                    else:
                        entrance.submit(job, alone)
                else:
                    failure = Failure("the model has been unloaded or replaced", Code.UNAVAILABLE)
                    self._services.refusals[Refusal.UNAVAILABLE] += 1
                    self._turn_away(message, failure)
            elif isinstance(message, Refused):
                if entrance := self._entrances.get(message.generation):
                    entrance.count_refusal()
                else:
                    self._services.refusals[message.refusal] += 1
            elif isinstance(message, SequenceRequestLost):
                self._diversions.cut(message, self._services.step_order)
            elif isinstance(message, TracedInfer):
                self._receive_traced(message)
            elif isinstance(message, OutputsCompared):
                self._comparisons.pop(message.id)(message)
            elif isinstance(message, Heartbeat):
                self._unanswered_heartbeats = 0
                self.allocation_error = message.allocation_error
            elif isinstance(message, CatalogSeen):
                self._catalog.seen(self._peer, message.epoch)
            else:
                self._receive_other(message)

    def exited(self, how: str) -> None:
        self._catalog.leave(self._peer)
        super().exited(how)
        while self._comparisons:
            self._comparisons.popitem()[1](None)

    def compare(
        self,
        old: list[TensorRef],
        new: list[TensorRef],
        then: Callable[[OutputsCompared | None], None],
    ) -> None:
        """Have it compare two replies' outputs, which the scheduler cannot read.

        `then` gets None if the frontend exits first.
        """
        if not self._alive:
            then(None)
            return
        number = next(self._services.tickets)
        self._comparisons[number] = then
        self._ledger.lend(self._peer, [*old, *new])
        self._outbox.send(self._peer, CompareOutputs(number, old, new))

    def _receive_traced(self, message: TracedInfer) -> None:
        infer, granted = message.infer, True
        if message.counted_for is not None:
            granted = self._tracing.take_one(message.counted_for)
            self._outbox.send(self._peer, TraceGranted(infer.id, granted))
        if granted and infer.generation in self._entrances:
            job = self.jobs[infer.id] = Job(infer, self, self._agenda.now_ns, self._tables.current)
            self._services.lightly_loaded = False  # A traced request never counts as alone.
            context, lag_ns = message.context, self._lag.total_ns
            context = replace(  # The job's times will be those of the core's clock.
                context,
                frontend=self._peer,
                started_ns=context.started_ns - lag_ns,
                epoch_ns=context.epoch_ns + lag_ns,
            )
            job.span = Span(job, context, "request", self._services)
            self._diversions.submit(job)
        else:
            self.receive([infer])
