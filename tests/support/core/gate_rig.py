"""A rig for the cache, splitting and ordering.

Its peers hash the tensors that they write, give as many rows as they get, and acknowledge replies.
"""

from hashlib import sha256

from msgspec.structs import replace

from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import Cancel, ModelCall, Reply, RequestDetails
from shoal.ipc.messages.workers import HashSettings
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.ipc.shm.pieces import blocks_of
from shoal.scheduler.core.events import Received
from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import ensemble, source, spec

CACHED = {"response_cache": {"enable": True}}
SPLITTING = {"parameters": {"shoal.split_oversized": {"string_value": "true"}}}


def model(name="m", batching=None, max_rows=8, cached=False, splits=False, **options):
    declares = replace(spec(batching, max_rows), cached=cached, splits_oversized=splits)
    return source(name, declares=declares, **options)


def ensemble_with(fields, *arguments, **options):
    """An ensemble with further `fields` in its configuration."""
    plain = ensemble(*arguments, **options)
    return replace(plain, config=plain.config | fields)


def changed(found):
    """The same model, as if the files of version 1 had been edited."""
    return replace(found, fingerprints={1: found.fingerprints[1] + ", changed"})


def digest(content):
    return sha256(repr(content).encode()).digest()


class GateRig(PipelineRig):
    def __init__(self, *sources, **settings):
        self.runs = []  # The model and the rows of each batch that has ended.
        self._hashed = {}
        self._contents = {}  # What each request's input stands for, by block.
        super().__init__(*sources, **settings)

    @property
    def cache(self):
        return self.core.parts.cache

    @property
    def held_blocks(self):
        return len(self.core.parts.ledger)

    def counts(self, name="m"):
        return next(one for one in self.statistics() if one.model == name)

    def made(self, content="a", model="m", rows=1, outputs=None, inputs=None, **details):
        """Make a request. `inputs` has, for each input, the fields that differ from the default."""
        infer = self.request(rows, model, details=RequestDetails(**details) if details else None)
        hashed = digest(content) if self.models[model].versions[-1].hashed else b""
        infer.inputs = [replace(infer.inputs[0], digest=hashed, **one) for one in inputs or [{}]]
        infer.outputs = outputs
        self._contents[infer.inputs[0].block] = content
        return infer

    def post(self, *arguments, **traits):
        """Send a request, and return its id. The arguments are those of `made`."""
        self.tell(FRONTEND, infer := self.made(*arguments, **traits))
        return infer.id

    def cancel(self, number):
        self.tell(FRONTEND, Cancel(number))

    def work(self, peer=None, failure=None, parameters=None, **traits):
        """End a batch. `traits` are what to change in each output."""
        worker = self._busy(peer)
        batch, worker.batch = worker.batch, []
        name, replies = worker.load.source.name, []
        self.runs.append((name, sum(infer.rows for infer in batch)))
        for infer in batch:
            reply = Reply(infer.id, [], worker.load.version, failure and Failure(*failure))
            content = self._contents.get(blocks_of(infer.inputs)[0]) or infer.inputs[0].digest
            for output in () if failure else infer.outputs or ["y"]:
                tensor = replace(self._output(worker.peer, infer.rows), shape=(infer.rows, 1))
                hashed = digest((name, content)) if infer.hashes_outputs else b""
                reply.outputs.append(replace(tensor, name=output, digest=hashed, **traits))
            reply.parameters = parameters
            replies.append(reply)
        self.tell(worker.peer, BatchDone(replies))

    def work_off(self, **traits):
        """Finish batches until none is running, and return the names of their models, joined."""
        before = len(self.runs)
        while self.running:
            self.work(**traits)
        return "".join(name for name, _ in self.runs[before:])

    def ran(self, *arguments, **traits):
        """Send a request that must succeed, and return the names of the models that ran for it."""
        number = self.post(*arguments, **traits)
        names = self.work_off()
        assert self.results[number] == "ok"
        return names

    def call_with(self, caller, model, content="a", rows=1):
        peer, number = self.worker(caller).peer, next(self._calls)
        hashed = digest(content) if model in self._hashed.get(peer, ()) else b""
        x = replace(self._output(peer, rows), name="x", shape=(rows, 1), digest=hashed)
        self.tell(peer, ModelCall(number, model, None, [x], [], RequestDetails(), False, True))
        return number

    def grow(self, peer, size_bytes):
        """Give a worker a new segment, in which its next outputs will lie."""
        self._segments[peer] = self.reserve(peer, size_bytes).segment
        return self._segments[peer]

    def segments_in_use(self):
        records = self.core.parts.segments.records
        return [segment for segment, record in records.items() if record.held_blocks]

    def segment_of(self, number):
        return self.replies[number].outputs[0].block >> OFFSET_BITS

    def _receive(self, peer, message):
        if isinstance(message, HashSettings):
            self._hashed[peer] = message.models
            return
        if isinstance(message, Reply) and message.outputs:
            self._events.append(Received(peer, Frame([], blocks_of(message.outputs))))
        super()._receive(peer, message)
