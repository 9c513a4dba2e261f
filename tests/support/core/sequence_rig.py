"""A rig for models with sequences, whose workers can return implicit state."""

from msgspec.structs import replace

from shoal.config.model import ANY_SIZE
from shoal.config.scheduling import Batching, ControlKind, ControlSpec, Sequences, StateSpec
from shoal.ipc.messages.batches import SequenceState
from shoal.ipc.messages.inference import (
    SEQUENCE_END,
    SEQUENCE_START,
    Cancel,
    ModelCall,
    Reply,
    RequestDetails,
)
from shoal.scheduler.core.pools.pool import WorkerPool
from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import SECOND, source, spec

IDLE_NS = 10 * SECOND
STATE = (StateSpec("past", "next", "UINT8", (ANY_SIZE,), (1,)),)


def id_control(datatype):
    return (ControlSpec("id", ControlKind.ID, datatype),)


def declared(slots=2, direct=True, batching=None, states=(), controls=(), **fields):
    batching = batching or Batching((1 if direct else fields.get("max_batch_size", 8) or 1,))
    sequences = Sequences(direct, slots, IDLE_NS, controls, states)
    return replace(spec(batching), sequences=sequences, **fields)


def model(*, options=None, versions=None, instances=1, **traits):
    return source("m", versions, instances, declared(**traits), **(options or {}))


def details(word, timeout_us=0):
    """`<a` starts sequence "a", `a` continues it and `a>` ends it. Digits are an integer id."""
    name = word.strip("<>")
    flags = SEQUENCE_START * word.startswith("<") | SEQUENCE_END * word.endswith(">")
    return RequestDetails("", None, int(name) if name.isdigit() else name, flags, 0, timeout_us)


class SequenceRig(PipelineRig):
    def __init__(self, *sources, **settings):
        self.ran = {}  # The worker that last got each request.
        super().__init__(*sources, **settings)

    def say(self, words, timeout_us=0, **traits):
        """Send a request for each word (see `details`) in one frame. Return the last id."""
        sent = [self.request(details=details(one, timeout_us), **traits) for one in words.split()]
        self.tell(FRONTEND, *sent)
        return sent[-1].id

    def play(self, words, **traits):
        """Run each request before sending the next. Return the workers, or the errors' codes."""
        outcomes = []
        for word in words.split():
            number = self.say(word, **traits)
            self.finish_all()
            result = self.results.get(number, "waits")
            outcomes.append(self.ran[number] if result == "ok" else result)
        return outcomes

    def call_with(self, word, caller="caller"):
        peer, number = self.worker(caller).peer, next(self._calls)
        inputs = [replace(self._output(peer, 1), name="x")]
        self.tell(peer, ModelCall(number, "m", None, inputs, [], details(word), False, True))
        return number

    def cancel(self, number):
        self.tell(FRONTEND, Cancel(number))

    def carry(self, infer=None, size_bytes=1):
        """Have the worker send the new state of a running request, and return that state."""
        worker = self.worker("m")
        state = replace(self._output(worker.peer, size_bytes), name="past", block_bytes=size_bytes)
        self.tell(worker.peer, SequenceState((infer or worker.batch[0]).ticket, [state]))
        return state

    @property
    def batch(self):
        return self.worker("m").batch

    def error(self, number):
        return self.replies[number].failure.message

    def assert_nothing_is_left(self):
        self.finish_all()
        self.wait(2 * IDLE_NS)
        self.finish_all()
        self.wait(2 * IDLE_NS)
        parts = self.core.parts
        replies = [*self.replies.values(), *self.responses]
        if blocks := [tensor.block for reply in replies for tensor in reply.outputs]:
            self.tell(FRONTEND, released=blocks)
        assert not parts.peers.get(FRONTEND).jobs
        assert (len(parts.ledger), parts.states.used_bytes) == (0, 0)
        space = parts.queue_space
        assert (len(parts.step_order), space.requests, space.size_bytes) == (0, 0, 0)
        pools = {
            one.dispatcher
            for each in parts.models.values()
            for one in each.serving.values()
            if isinstance(one, WorkerPool) and one.spec.sequences
        }
        assert {
            one for each in parts.sequence_routers.by_model.values() for one in each.hosts.values()
        } == pools
        for one in pools:
            assert not (one.pending or one.has_sequences or one.sequences)
            assert not (one._batched or one._unanswered or one._waiting.awaiting_slot)

    def _receive(self, peer, message):
        super()._receive(peer, message)
        if peer in self.workers and not isinstance(message, Reply):
            self.ran |= {infer.id: peer for infer in self.workers[peer].batch}
