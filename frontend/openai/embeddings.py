"""Serves /v1/embeddings, by splitting a list of texts into batches that the model can take."""

import base64
import math
from collections import deque
from typing import Final

import msgspec
import numpy as np

from shoal.config.datatypes import BYTES
from shoal.errors import Code, ShoalError
from shoal.frontend.inference.codec.document import WireInput
from shoal.frontend.inference.codec.request import DecodedRequest, OutputForm
from shoal.frontend.inference.codec.values import to_json
from shoal.frontend.openai.capabilities import INPUT_TOKENS, counts_tokens, embedder_of
from shoal.frontend.openai.fields import Fields
from shoal.frontend.openai.model_requests import ModelRequests, read_count
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.response_stream import ResponseStream
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.statuses import FieldError
from shoal.ipc.messages.inference import Reply
from shoal.ipc.shm.tensors import Array, join_bytes, read_array

# Enough to keep several instances busy, and too few for one long list to fill a model's queue.
MAX_BATCHES_AT_ONCE: Final = 4


class Embeddings:
    """One call for embeddings. `take` gives the whole response or an error, and after that None."""

    has_more_now = False

    def __init__(self, requests: ModelRequests, fields: Fields) -> None:
        self._requests = requests
        self._fields = fields
        self._unsent: deque[str] = deque(fields["input"])
        self._batches: list[_TextBatch] = []
        self._running: deque[ResponseStream] = deque()
        self._ended = False

    async def take(self) -> bytes | Exception | None:
        while self._unsent or self._running:
            while self._unsent and len(self._running) < MAX_BATCHES_AT_ONCE:
                self._running.append(self._requests.start(self._next_batch))
            result = await self._running[0].take()
            if isinstance(result, Exception):
                return result
            if result is None and not self._ended:
                self._running.popleft()
        if self._ended:
            return None
        self._ended = True
        return self._document()

    def cancel(self) -> None:
        self._ended = True
        self._unsent.clear()
        while self._running:
            self._running.pop().cancel()

    def _next_batch(self, target: TargetVersion) -> "_TextBatch":
        rows = min(len(self._unsent), target.spec.max_batch_size or 1)
        texts = [self._unsent.popleft() for _ in range(rows)]
        self._batches.append(_TextBatch(target, texts, self._fields))
        return self._batches[-1]

    def _document(self) -> bytes:
        model = self._fields["model"]
        if any(len(batch.vectors) != batch.request.rows for batch in self._batches):
            raise ShoalError(f"model {model!r} did not give one vector a text", Code.INTERNAL)
        vectors = (vector for batch in self._batches for vector in batch.vectors)
        data = [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors)
        ]
        tokens = sum(batch.tokens for batch in self._batches)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return msgspec.json.encode({"object": "list", "data": data, "model": model, "usage": usage})


class _TextBatch:
    """The `Translation` for one batch of texts. It keeps the vectors until all batches are done."""

    def __init__(self, target: TargetVersion, texts: list[str], fields: Fields) -> None:
        spec = target.spec
        if (embedder := embedder_of(spec)) is None:
            message = (
                f"model {spec.name!r} does not embed text: that takes one string input, and one "
                "vector of floats as the only output or as the one with 'embed' in its name"
            )
            raise FieldError("model", message)
        self.vectors: list[object] = []  # Each is already in the form that the client asked for.
        self.tokens = 0
        self._fields = fields
        self._output = embedder.vector.name
        shape = (len(texts), *[1] * (len(spec.client_shape(embedder.text)) - 1))
        inputs = [WireInput(embedder.text.name, BYTES, shape)]
        rows = target.checker.check_inputs(inputs)
        outputs = [self._output, *([INPUT_TOKENS] if counts_tokens(spec, INPUT_TOKENS) else [])]
        self.request = DecodedRequest(inputs, [join_bytes(texts)], rows)
        self.request.outputs = dict.fromkeys(outputs, OutputForm())

    def encode(self, reply: Reply, read: TensorReader) -> bytes:
        self.tokens += read_count(reply, read, INPUT_TOKENS)
        for tensor in reply.outputs:
            if tensor.name != self._output:
                continue
            rows, length = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
            if len(self.vectors) + rows > self.request.rows:
                message = f"output {tensor.name!r} has more vectors than there are texts"
                raise ShoalError(message, Code.INTERNAL)
            if self._fields.get("dimensions", length) != length:
                message = f"this model's vectors have {length} dimensions; leave out 'dimensions'"
                raise FieldError("dimensions", message)
            given = read_array(read(tensor), tensor.datatype, (rows, length))
            with np.errstate(over="ignore"):
                vectors = given.astype(np.float32)
            if tensor.datatype == "FP64" and (np.isinf(vectors) & np.isfinite(given)).any():
                message = f"output {tensor.name!r} has a value beyond FP32, in which it is sent"
                raise ShoalError(message, Code.INTERNAL)
            self.vectors += map(self._encoded, vectors)
        return b""

    def _encoded(self, vector: Array) -> object:
        if self._fields.get("encoding_format") == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return to_json(self._output, "FP32", vector.shape, vector.tobytes())
