"""The way from an OpenAI request to a model, which is the one that every inference takes."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import msgspec

from shoal.config.datatypes import BYTES
from shoal.errors import Code, ShoalError
from shoal.frontend.access_log import note_model
from shoal.frontend.inference.codec.generate import decode_generate
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import DecodedRequest, OutputForm
from shoal.frontend.inference.service import Inference
from shoal.frontend.parameters import Headers, read_details
from shoal.frontend.scheduler_client.catalog import Target
from shoal.frontend.scheduler_client.response_stream import ResponseStream
from shoal.frontend.scheduler_client.session import Reader, Session
from shoal.ipc.messages.inference import Reply
from shoal.ipc.shm.tensors import read_array, split_bytes


class Translation(Protocol):
    """One inference request, and what becomes of each of its responses."""

    request: DecodedRequest

    def encode(self, reply: Reply, read: Reader) -> bytes: ...


class Calls:
    """Those that one HTTP request makes."""

    def __init__(self, inference: Inference, model: str, headers: Headers) -> None:
        note_model(model)
        self._inference = inference
        self._model = model
        self._headers = headers
        self._forwarded = inference.forwarded(headers)
        self._version = ""  # The first call's, after it: two versions' results must not be mixed.

    def start(self, translate: Callable[[Target], Translation]) -> ResponseStream:
        translation: Translation

        def decode(target: Target, session: Session) -> DecodedRequest:
            nonlocal translation
            translation = translate(target)
            request = translation.request
            request.details, request.details_bytes = read_details("", {}, self._forwarded)
            self._version = str(target.version)
            return request

        def listen(request: int, session: Session, plan: ReplyPlan) -> ResponseStream:
            return ResponseStream(request, session, translation.encode, not plan.spec.decoupled)

        return self._inference.begin(self._model, self._version, self._headers, decode, listen)


def flat_request(target: Target, inputs: Mapping[str, object], *outputs: str) -> DecodedRequest:
    """The inputs get their datatypes and shapes as they would on `/generate`."""
    request = decode_generate(msgspec.json.encode(inputs), {}, target.spec, target.signature)
    request.outputs = dict.fromkeys(outputs, OutputForm())
    return request


def read_text(reply: Reply, read: Reader, name: str) -> bytes:
    """Empty if this response lacks the output."""
    for tensor in reply.outputs:
        if tensor.name == name and (count := math.prod(tensor.shape)):
            if tensor.datatype != BYTES or count > 1:
                given = f"{tensor.datatype} {list(tensor.shape)}"
                raise ShoalError(f"output {name!r} is {given}, not one string", Code.INTERNAL)
            return split_bytes(read(tensor), 1)[0]
    return b""


def read_count(reply: Reply, read: Reader, name: str) -> int:
    """The sum of an output's elements, or 0 if this response lacks it."""
    tensors = [one for one in reply.outputs if one.name == name]
    return sum(int(read_array(read(one), one.datatype, one.shape).sum()) for one in tensors)
