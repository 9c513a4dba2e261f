"""The core's stand-in for a frontend."""

from collections.abc import Callable

from shoal.config.errors import Code
from shoal.ipc.messages import Ask, Cancel, CatalogSeen, Failure, Infer, Message, Refused, Reply
from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services


class Frontend:
    def __init__(
        self, peer: Peer, services: Services, catalog: Catalog, on_ask: Callable[[Peer, Ask], None]
    ) -> None:
        self._peer = peer
        self._alive = True
        self._jobs: dict[int, Job] = {}
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox
        self._queues = services.queues
        self._catalog = catalog
        self._on_ask = on_ask
        catalog.join(peer)

    def receive(self, messages: list[Message]) -> None:
        now_ns = self._agenda.now_ns
        for message in messages:
            if isinstance(message, Infer):
                job = self._jobs[message.id] = Job(message, self, now_ns)
                if queue := self._queues.get(message.generation):
                    queue.submit(job)
                else:
                    self._ledger.discard(message.inputs)
                    failure = Failure("the model has been unloaded or replaced", Code.UNAVAILABLE)
                    self.deliver(job, Reply(message.id, [], failure=failure))
            elif isinstance(message, Cancel):
                if cancelled := self._jobs.get(message.id):
                    cancelled.cancel()
            elif isinstance(message, Refused):
                if queue := self._queues.get(message.generation):
                    queue.count_refusal()
            elif isinstance(message, CatalogSeen):
                self._catalog.seen(self._peer, message.epoch)
            elif isinstance(message, Ask):
                self._on_ask(self._peer, message)

    def deliver(self, job: Job, reply: Reply) -> None:
        if reply.final:
            del self._jobs[reply.id]
        if self._alive:
            self._ledger.lend(self._peer, reply.outputs)
            self._outbox.send(self._peer, reply)
        else:
            self._ledger.discard(reply.outputs)

    def exited(self, how: str) -> None:
        self._alive = False
        self._catalog.leave(self._peer)
        for job in list(self._jobs.values()):
            job.cancel()
