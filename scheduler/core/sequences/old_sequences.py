"""When a reload removes `sequence_batching`, routes open sequences to the old generation."""

from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.requests.job import Job, JobSink
from shoal.scheduler.core.requests.reply_sender import ReplySender
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.sequences.flags import id_of, starts
from shoal.scheduler.core.sequences.router import SequenceRouter
from shoal.scheduler.core.sequences.step_order import StepOrder


class OldSequenceRouter:
    """A `JobSink` that gets the new generation's requests before any of its gates.

    A request that continues an open sequence goes to the generation that has the sequence. Any
    other request goes on to `inner`.
    """

    def __init__(
        self,
        inner: JobSink,
        generation: Generation,
        router: SequenceRouter,
        sender: ReplySender,
        ledger: Ledger,
        step_order: StepOrder,
    ) -> None:
        self._inner = inner
        self._generation = generation
        self._router = router
        self._sender = sender
        self._ledger = ledger
        self._step_order = step_order

    def submit(self, job: Job, alone: bool = False) -> None:
        infer, generation, host = job.infer, self._generation, None
        try:
            if starts(infer):
                self._router.start(infer, generation.version)
            elif id_of(infer):
                host = self._router.find(infer, generation.version, generation.spec)
        except ShoalError as error:
            self._ledger.discard(infer.inputs)
            failure = Failure.of(error)
            self._sender.fail(job, failure, FailureCause.OTHER)
            self._step_order.abort_sequence_of(
                job, generation.source.name, generation.version, failure
            )
        else:
            (host or self._inner).submit(job, alone)
