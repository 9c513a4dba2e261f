"""A rig for ensembles, calls and streams. Its workers write outputs, and are found by model."""

from itertools import count

from msgspec.structs import replace

from shoal.ipc.messages.batches import BatchDone, StreamedReply
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import ModelCall, Reply, RequestDetails, TensorRef
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.scheduler.core.events import Send
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, source, spec


def decoupled(name="m", batching=None, **options):
    return source(name, declares=replace(spec(batching), decoupled=True), **options)


class PipelineRig(Rig):
    """`replies` has only the last reply to each request. The earlier ones are in `responses`."""

    def __init__(self, *sources, **settings):
        self.responses = []
        self.returned = {}  # The last reply to each call from a model.
        self._released = set()
        self._segments = {}
        self._offsets = count()
        self._calls = count(1)
        super().__init__(*sources, **settings)

    @property
    def running(self):
        """The model and version of each running batch."""
        loads = [worker.load for worker in self.workers.values() if worker.batch]
        return sorted((load.source.name, load.version) for load in loads)

    def worker(self, model):
        """The model's oldest busy worker, or else its oldest worker."""
        workers_of_model = [one for one in self.workers.values() if one.load.source.name == model]
        return min(workers_of_model, key=lambda one: not one.batch)

    def answer(self, model):
        """Finish the model's batch of one request, and return the output's block."""
        peer = self.worker(model).peer
        output = self._output(peer, 1)
        self.finish(peer, outputs=[output])
        return output.block

    def defer(self, model="m", rescheduled=False):
        """End the model's batch without answering its requests, and return them."""
        worker = self.worker(model)
        batch, worker.batch = worker.batch, []
        tickets = tuple(infer.ticket for infer in batch if rescheduled)
        self.tell(worker.peer, BatchDone([None] * len(batch), rescheduled=tickets))
        return batch

    def respond(self, infer, model="m", size_bytes=1, final=False):
        """Stream one response to a request."""
        peer = self.worker(model).peer
        outputs = [self._output(peer, size_bytes)] if size_bytes else []
        self.tell(peer, StreamedReply(infer.ticket, Reply(infer.id, outputs, 1, final=final)))

    def call(self, caller, model, blocking=True, peer=None):
        peer, number = peer or self.worker(caller).peer, next(self._calls)
        inputs = [replace(self._output(peer, 1), name="x")]
        self.tell(
            peer, ModelCall(number, model, None, inputs, [], RequestDetails(), False, blocking)
        )
        return number

    def is_free(self, block):
        self.wait(50 * MS)
        return block in self._released

    def told(self, kind):
        """The messages of this type that the core has sent, and the rig has not acted on."""
        sent = (message for effect in self.done(Send) for message in effect.frame.messages)
        return [message for message in sent if isinstance(message, kind)]

    def _output(self, peer, size_bytes):
        if peer not in self._segments:
            self._segments[peer] = self.reserve(peer, 4096).segment
        block = self._segments[peer] << OFFSET_BITS | next(self._offsets)
        return TensorRef("y", "UINT8", (1, size_bytes), block, 0, size_bytes)

    def _perform(self, effect):
        match effect:
            case Send(_, Frame(released=released)):
                self._released.update(released)
        super()._perform(effect)

    def _receive(self, peer, message):
        if isinstance(message, Reply) and peer != FRONTEND:
            self.returned[message.id] = message
        elif isinstance(message, Reply) and not message.final:
            self.responses.append(message)
        else:
            super()._receive(peer, message)
