"""The core's stand-ins for those who send requests: frontends, and models that call others."""

from msgspec.structs import replace

from shoal.config.errors import Code, ShoalError
from shoal.ipc import messages
from shoal.ipc.messages import Call, Failure, Infer, Message, Reply
from shoal.ipc.reports import Refusal
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.spans import Span
from shoal.scheduler.core.trace_settings import TraceSettings


class _Client:
    def __init__(self, peer: Peer, services: Services) -> None:
        self.jobs: dict[int, Job] = {}
        self._peer = peer
        self._alive = True
        self._services = services
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox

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
        for job in list(self.jobs.values()):
            job.cancel()

    def _receive_other(self, message: Message) -> None:
        if isinstance(message, messages.Ask):
            self._services.on_ask(self._peer, message)
        elif isinstance(message, messages.Cancel) and (job := self.jobs.get(message.id)):
            job.cancel()
        elif isinstance(message, messages.Credit) and (job := self.jobs.get(message.id)):
            job.credit(message.size_bytes)

    def _turn_away(self, request: Infer | Call, failure: Failure) -> None:
        self._ledger.discard(request.inputs)
        self._outbox.send(self._peer, Reply(request.id, [], failure=failure))


class Frontend(_Client):
    def __init__(
        self, peer: Peer, services: Services, catalog: Catalog, tracing: TraceSettings
    ) -> None:
        super().__init__(peer, services)
        self._tracing = tracing
        self._entrances = services.entrances
        self._catalog = catalog
        catalog.join(peer)

    @property
    def waiting(self) -> bool:
        return any(not job.cancelled for job in self.jobs.values())

    def receive(self, received: list[Message]) -> None:
        single = len(received) == 1
        for message in received:
            if isinstance(message, Infer):
                alone = single and message.size_bytes <= messages.SMALL_BYTES
                self._services.lightly_loaded = alone and not self.jobs
                if entrance := self._entrances.get(message.generation):
                    job = self.jobs[message.id] = Job(message, self, self._agenda.now_ns)
                    entrance.submit(job, alone)
                else:
                    failure = Failure("the model has been unloaded or replaced", Code.UNAVAILABLE)
                    self._services.refusals[Refusal.UNAVAILABLE] += 1
                    self._turn_away(message, failure)
            elif isinstance(message, messages.Refused):
                if entrance := self._entrances.get(message.generation):
                    entrance.count_refusal()
                else:
                    self._services.refusals[message.refusal] += 1
            elif isinstance(message, messages.Traced):
                self._receive_traced(message)
            elif isinstance(message, messages.CatalogSeen):
                self._catalog.seen(self._peer, message.epoch)
            else:
                self._receive_other(message)

    def exited(self, how: str) -> None:
        self._catalog.leave(self._peer)
        super().exited(how)

    def _receive_traced(self, message: messages.Traced) -> None:
        infer, granted = message.infer, True
        if message.counted_for is not None:
            granted = self._tracing.take_one(message.counted_for)
            self._outbox.send(self._peer, messages.Counted(infer.id, granted))
        if granted and (entrance := self._entrances.get(infer.generation)):
            job = self.jobs[infer.id] = Job(infer, self, self._agenda.now_ns)
            self._services.lightly_loaded = False  # A traced request never counts as alone.
            context = replace(message.context, frontend=self._peer)
            job.span = Span(job, context, "request", self._services)
            entrance.submit(job)
        else:
            self.receive([infer])


class Caller(_Client):
    """One worker, as a client. Its calls join the ordinary queues."""

    def __init__(self, peer: Peer, services: Services, model: str) -> None:
        super().__init__(peer, services)
        self._model = model
        self.blocking: set[int] = set()  # The calls that its batch cannot end without.

    def receive(self, message: Message) -> None:
        if not isinstance(message, Call):
            self._receive_other(message)
            return
        try:
            infer = self._admit(message)
        except ShoalError as error:
            self._services.cache.note_refusal(self._model)
            self._turn_away(message, Failure(error.message, error.code))
            return
        job = self.jobs[infer.id] = Job(infer, self, self._agenda.now_ns, called=True)
        if message.details.trace is not None:
            job.span = Span(job, message.details.trace, "call", self._services)
        self._services.cache.note_use(self._model, message.model)
        if message.blocking:
            self.blocking.add(infer.id)
        self._services.entrances[infer.generation].submit(job)
        self._services.on_call()

    def deliver(self, job: Job, reply: Reply) -> None:
        if reply.final:
            self.blocking.discard(reply.id)
        super().deliver(job, reply)

    def _admit(self, call: Call) -> Infer:
        target = self._services.directory.choose(call.model, call.version)
        if target.spec.decoupled and not call.streaming:
            raise ShoalError(f"model {call.model!r} is decoupled: call it with decoupled=True")
        rows = target.signature.check_inputs(call.inputs)
        target.signature.check_outputs(call.outputs)
        size_bytes = sum(tensor.size_bytes for tensor in call.inputs)
        outputs, pinned = call.outputs or None, call.version is not None
        return Infer(
            call.id, target.id, rows, size_bytes, call.inputs, outputs, call.details, pinned
        )
