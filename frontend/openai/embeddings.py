"""Serves /v1/embeddings, by splitting a list of texts into batches that the model can take."""

import base64
import math
from collections import deque
from collections.abc import Sequence
from typing import Final

import msgspec
import numpy as np
from msgspec import Struct

from shoal.config.datatypes import BYTES
from shoal.errors import Code, ShoalError
from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.inference.bodies import RequestBody, inflated
from shoal.frontend.inference.codec.document import WireInput
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import DecodedRequest, OutputForm
from shoal.frontend.inference.codec.values import to_json
from shoal.frontend.inference.codec_jobs import DecodeJob, EncodeJob
from shoal.frontend.inference.costs import request_cost
from shoal.frontend.inference.offloader import PreparedRequest
from shoal.frontend.inference.streams import StreamFormat
from shoal.frontend.offload.jobs import Buffer, HelperJob, shortened
from shoal.frontend.offload.process import JobOutput
from shoal.frontend.openai.capabilities import INPUT_TOKENS, counts_tokens, embedder_of
from shoal.frontend.openai.fields import read_embedding
from shoal.frontend.openai.model_requests import ModelRequests, read_count
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.response_stream import ResponseStream
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.frontend.statuses import FieldError
from shoal.ipc.messages.inference import Reply, TensorRef
from shoal.ipc.shm.tensors import Array, join_bytes, read_array

# Enough to keep several instances busy, and too few for one long list to fill a model's queue.
MAX_BATCHES_AT_ONCE: Final = 4


class EmbeddingOptions(Struct):
    """The fields of a call, other than its texts."""

    model: str
    dimensions: int | None
    is_base64: bool


class ReadEmbedding(HelperJob[EmbeddingOptions]):
    """Parses a call. Each part is one text, in the binary form of a BYTES element."""

    inflate_bytes: int

    def run(self, inputs: Sequence[Buffer]) -> tuple[EmbeddingOptions, Sequence[Buffer]]:
        fields = read_embedding(bytes(inflated(inputs[0], self.inflate_bytes)))
        is_base64 = fields.get("encoding_format") == "base64"
        options = EmbeddingOptions(shortened(fields["model"]), fields.get("dimensions"), is_base64)
        return options, [join_bytes([text]) for text in fields["input"]]


async def read_embedding_call(body: RequestBody) -> JobOutput[EmbeddingOptions]:
    job = ReadEmbedding(body.inflate_bytes)
    if body.text_cost.needs_helper:
        return await body.read_in_helper(job)
    options, texts = job.run([await body.read_inline()])
    return JobOutput(options, list(map(len, texts)), b"".join(texts))


class Embeddings:
    """One call for embeddings. `take` gives the whole response or an error, and after that None."""

    has_more_now = False

    def __init__(self, requests: ModelRequests, call: JobOutput[EmbeddingOptions]) -> None:
        self._requests = requests
        self._options = call.result
        # The texts, end to end. They count against the budget until the call ends.
        self._texts = requests.offloader.uploads.keep(call.data)
        self._unsent = call.sizes_bytes  # The size of each text that is in no batch yet.
        self._sent = self._sent_bytes = 0
        self._batches: list[_VectorBatch] = []
        self._running: deque[ResponseStream] = deque()
        self._ended = False

    async def take(self) -> bytes | Exception | None:
        while self._unsent or self._running:
            if self._unsent and len(self._running) < MAX_BATCHES_AT_ONCE:
                await self._start_batch()
                continue
            result = await self._running[0].take()
            if isinstance(result, Exception):
                return result
            if result is None and not self._ended:
                self._running.popleft()
        if self._ended:
            return None
        self._ended = True
        return await self._requests.offloader.pacer.join(self._document())

    def cancel(self) -> None:
        self._ended = True
        self._unsent = []
        self._texts.close()
        while self._running:
            self._running.pop().cancel()

    async def _start_batch(self) -> None:
        job = DecodeTextBatch(self._sent_bytes, self._unsent)
        cost = request_cost((), tensor_bytes=len(self._texts.view) - self._sent_bytes)
        await self._requests.prepare(job, self._texts, cost, self._submit)

    def _submit(self, ready: PreparedRequest) -> None:
        def translate(
            target: TargetVersion, session: SchedulerSession
        ) -> tuple[DecodedRequest, StreamFormat]:
            request = ready.decode(target, session)
            assert request.outputs is not None
            output = next(iter(request.outputs))
            batch = _VectorBatch(output, self._sent, request.rows, self._options)
            self._batches.append(batch)
            self._sent += request.rows
            self._sent_bytes += len(request.contents[0])
            self._unsent = self._unsent[request.rows :]
            return request, batch

        if not self._ended:
            self._running.append(self._requests.start(translate))

    def _document(self) -> list[Buffer]:
        """Return the response in parts, so that its vectors are not copied here."""
        model = self._options.model
        if any(batch.missing for batch in self._batches):
            raise ShoalError(f"model {model!r} did not give one vector a text", Code.INTERNAL)
        tokens = sum(batch.tokens for batch in self._batches)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        frame = msgspec.json.encode({"object": "list", "data": [], "model": model, "usage": usage})
        before, bracket, after = frame.partition(b"[")
        return [before + bracket, *(one for batch in self._batches for one in batch.entries), after]


class DecodeTextBatch(DecodeJob):
    """Makes a request of as many texts as the model can take, from the one at `offset`."""

    offset: int
    sizes_bytes: list[int]

    def decode(self, body: Buffer, target: TargetVersion, regions: Regions) -> DecodedRequest:
        spec = target.spec
        if (embedder := embedder_of(spec)) is None:
            message = (
                f"model {spec.name!r} does not embed text: that takes one string input, and one "
                "vector of floats as the only output or as the one with 'embed' in its name"
            )
            raise FieldError("model", message)
        sizes_bytes = self.sizes_bytes[: spec.max_batch_size or 1]
        shape = (len(sizes_bytes), *[1] * (len(spec.client_shape(embedder.text)) - 1))
        inputs = [WireInput(embedder.text.name, BYTES, shape)]
        rows = target.checker.check_inputs(inputs)
        request = DecodedRequest(
            inputs, [memoryview(body)[self.offset :][: sum(sizes_bytes)]], rows
        )
        counted = [INPUT_TOKENS] if counts_tokens(spec, INPUT_TOKENS) else []
        request.outputs = dict.fromkeys([embedder.vector.name, *counted], OutputForm())
        return request


class _VectorCounts(Struct):
    vectors: int
    tokens: int


class _EncodeVectors(EncodeJob[_VectorCounts]):
    """Gives the entries of the response's `data`. All but the call's first begin with a comma."""

    output: str
    first_index: int
    missing: int  # How many texts of the batch have no vector yet.
    options: EmbeddingOptions

    def encode(
        self, reply: Reply, plan: ReplyPlan, read: TensorReader
    ) -> tuple[_VectorCounts, Sequence[Buffer]]:
        tokens = read_count(reply, read, INPUT_TOKENS)
        tensors = [one for one in reply.outputs if one.name == self.output]
        vectors = [vector for one in tensors for vector in self._vectors(one, read)]
        entries = [
            b"," * bool(index) + self._entry(index, vector)
            for index, vector in enumerate(vectors, self.first_index)
        ]
        return _VectorCounts(len(entries), tokens), [b"".join(entries)]

    def _vectors(self, tensor: TensorRef, read: TensorReader) -> Array:
        rows, length = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
        if rows > self.missing:
            message = f"output {tensor.name!r} has more vectors than there are texts"
            raise ShoalError(message, Code.INTERNAL)
        if self.options.dimensions not in (None, length):
            message = f"this model's vectors have {length} dimensions; leave out 'dimensions'"
            raise FieldError("dimensions", message)
        given = read_array(read(tensor), tensor.datatype, (rows, length))
        with np.errstate(over="ignore"):
            vectors = given.astype(np.float32)
        if tensor.datatype == "FP64" and (np.isinf(vectors) & np.isfinite(given)).any():
            message = f"output {tensor.name!r} has a value beyond FP32, in which it is sent"
            raise ShoalError(message, Code.INTERNAL)
        return vectors

    def _entry(self, index: int, vector: Array) -> bytes:
        values: object
        if self.options.is_base64:
            values = base64.b64encode(vector.tobytes()).decode()
        else:
            values = to_json(self.output, "FP32", vector.shape, vector.tobytes())
        return msgspec.json.encode({"object": "embedding", "index": index, "embedding": values})


class _VectorBatch:
    """The `StreamFormat` for one batch of texts. It keeps its entries until all are done."""

    def __init__(self, output: str, first_index: int, rows: int, options: EmbeddingOptions) -> None:
        self.entries: list[bytes] = []
        self.missing = rows
        self.tokens = 0
        self._output = output
        self._end_index = first_index + rows
        self._options = options

    def next_job(self) -> EncodeJob[_VectorCounts]:
        index = self._end_index - self.missing
        return _EncodeVectors(self._output, index, self.missing, self._options)

    def absorb(self, result: _VectorCounts, data: bytes) -> Sequence[Buffer]:
        self.entries.append(data)
        self.missing -= result.vectors
        self.tokens += result.tokens
        return []
