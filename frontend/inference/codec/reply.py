"""Encodes a response. The result is a copy, so a slow client pins no shared memory."""

from collections.abc import Callable
from typing import Final, final

import msgspec
from msgspec import Struct

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec, Shape
from shoal.frontend.inference.codec.classification import classify
from shoal.frontend.inference.codec.request import Buffer, OutputForm
from shoal.frontend.inference.codec.values import Values, exactly, to_json
from shoal.ipc.messages.inference import Reply, TensorRef

BINARY: Final = "application/octet-stream"
_TRIMMED_BYTES: Final = 4 << 20


@final
class EncodedReply(Struct, gc=False):
    body: bytes
    json_length: int | None = None  # Set if a binary tail follows the JSON.


class ReplyPlan(Struct, gc=False):
    """What encoding needs to remember of the request."""

    spec: ModelSpec
    request_id: str
    forms: dict[str, OutputForm] | None
    default_form: OutputForm

    def in_order(self, outputs: list[TensorRef]) -> list[TensorRef]:
        """In the order that the client listed them in, or else in the model's."""
        if not self.forms or len(outputs) < 2:
            return outputs
        by_name = {tensor.name: tensor for tensor in outputs}
        return [by_name[name] for name in self.forms if name in by_name]


class _Output(Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: Shape
    data: Values | None = None
    parameters: dict[str, int] | None = None


class _Document(Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    outputs: list[_Output]
    id: str = ""
    parameters: msgspec.Raw | None = None


_encode: Final = msgspec.json.Encoder().encode


def encode_reply(
    reply: Reply, plan: ReplyPlan, read: Callable[[TensorRef], Buffer]
) -> EncodedReply:
    outputs = []
    tail = []
    for tensor in plan.in_order(reply.outputs) if plan.forms else reply.outputs:
        name, datatype, shape, data = tensor.name, tensor.datatype, tensor.shape, read(tensor)
        form = plan.forms[name] if plan.forms else plan.default_form
        if form.classes:
            datatype = BYTES
            shape, data = classify(tensor, data, form.classes, plan.spec)
        if form.binary:
            outputs.append(_Output(name, datatype, shape, None, {"binary_data_size": len(data)}))
            tail.append(data)
        elif form.window is not None:
            form.window.write(data)
            outputs.append(_Output(name, datatype, shape))
        else:
            outputs.append(_Output(name, datatype, shape, to_json(name, datatype, shape, data)))
    parameters = exactly(reply.parameters) if reply.parameters else None
    text = _encode(
        _Document(plan.spec.name, f"{reply.version}", outputs, plan.request_id, parameters)
    )
    if tail:
        return EncodedReply(b"".join([text, *tail]), len(text))
    return EncodedReply(text if len(text) < _TRIMMED_BYTES else trimmed(text))


def trimmed(text: bytes) -> bytes:
    """msgspec's result keeps up to half as much again in spare room, which nothing would count."""
    return text if len(text) < _TRIMMED_BYTES else bytes(memoryview(text))
