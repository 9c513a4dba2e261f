"""Submits the inference requests behind an OpenAI call, and reads tensors from their responses."""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from shoal.config.datatypes import BYTES
from shoal.errors import Code, ShoalError
from shoal.frontend.access_log import note_model
from shoal.frontend.inference.codec.generate import decode_generate
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import DecodedRequest, OutputForm
from shoal.frontend.inference.codec_jobs import DecodeJob
from shoal.frontend.inference.costs import Cost
from shoal.frontend.inference.offloader import PreparedRequest
from shoal.frontend.inference.service import Inference
from shoal.frontend.inference.streams import JobEncoder, StreamFormat
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.parameters import Headers, read_details
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.response_stream import ResponseStream
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.ipc.messages.inference import Reply
from shoal.ipc.shm.tensors import read_array, split_bytes

T = TypeVar("T")

# Given the chosen version, returns the request to submit and how to write its responses.
Translate = Callable[[TargetVersion, SchedulerSession], tuple[DecodedRequest, StreamFormat]]


class ModelRequests:
    """Submits the requests that one HTTP call needs: one for a completion, several for embeddings.

    They all go to the version that the first went to, so two versions' results are never mixed.
    """

    def __init__(self, inference: Inference, model: str, headers: Headers) -> None:
        note_model(model)
        self.offloader = inference.offloader
        self._inference = inference
        self._model = model
        self._headers = headers
        self._forwarded = inference.forwarded(headers)
        self._version = ""  # Empty until the first request has chosen one.

    def start(self, translate: Translate) -> ResponseStream:
        """Choose the model's version, have `translate` build a request for it, and submit that."""
        form: StreamFormat

        def decode(target: TargetVersion, session: SchedulerSession) -> DecodedRequest:
            nonlocal form
            request, form = translate(target, session)
            request.details, request.details_bytes = read_details("", {}, self._forwarded)
            self._version = str(target.version)
            return request

        def listen(request: int, session: SchedulerSession, plan: ReplyPlan) -> ResponseStream:
            encoder = JobEncoder(self.offloader, plan, form)
            return ResponseStream(request, session, encoder, not plan.spec.decoupled)

        return self._inference.begin(self._model, self._version, self._headers, decode, listen)

    async def prepare(
        self, job: DecodeJob, body: Upload, cost: Cost, begin: Callable[[PreparedRequest], T]
    ) -> T:
        """Do the costly part of building a request. Then call `begin`, which must call `start`."""
        return await self.offloader.prepare(self._model, self._version, job, body, cost, begin)


def flat_request(
    target: TargetVersion, inputs: Mapping[str, object], *outputs: str
) -> DecodedRequest:
    """Build a request from plain values, which get datatypes and shapes as on `/generate`."""
    request = decode_generate(msgspec.json.encode(inputs), {}, target.spec, target.checker)
    request.outputs = dict.fromkeys(outputs, OutputForm())
    return request


def read_text(reply: Reply, read: TensorReader, name: str) -> bytes:
    """Return the one string of an output, or an empty one if this response lacks the output."""
    for tensor in reply.outputs:
        if tensor.name == name and (count := math.prod(tensor.shape)):
            if tensor.datatype != BYTES or count > 1:
                given = f"{tensor.datatype} {list(tensor.shape)}"
                raise ShoalError(f"output {name!r} is {given}, not one string", Code.INTERNAL)
            return split_bytes(read(tensor), 1)[0]
    return b""


def read_count(reply: Reply, read: TensorReader, name: str) -> int:
    """Return the sum of an output's elements, or 0 if this response lacks it."""
    tensors = [one for one in reply.outputs if one.name == name]
    return sum(int(read_array(read(one), one.datatype, one.shape).sum()) for one in tensors)
