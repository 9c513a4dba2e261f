"""Encodes a response. The result is a copy, so a slow client pins no shared memory."""

import math
from collections.abc import Callable
from typing import Any, Final

import orjson
from msgspec import Struct

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec
from shoal.frontend.codec.classification import classify
from shoal.frontend.codec.request import Buffer, OutputForm
from shoal.frontend.codec.values import exactly, to_json
from shoal.ipc.messages import Reply, Tensor

BINARY: Final = "application/octet-stream"


class EncodedReply(Struct, gc=False):
    body: bytes
    json_length: int | None = None  # Set if a binary tail follows the JSON.


class ReplyPlan(Struct, gc=False):
    """What encoding needs to remember of the request."""

    spec: ModelSpec
    request_id: str
    forms: dict[str, OutputForm] | None
    default_form: OutputForm


def encode_reply(reply: Reply, plan: ReplyPlan, read: Callable[[Tensor], Buffer]) -> EncodedReply:
    outputs: list[dict[str, Any]] = []
    tail = []
    for tensor in reply.outputs:
        name, datatype, shape, data = tensor.name, tensor.datatype, tensor.shape, read(tensor)
        form = plan.forms[name] if plan.forms else plan.default_form
        if form.classes:
            datatype = BYTES
            shape, data = classify(tensor, data, form.classes, plan.spec)
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
        if form.binary:
            output["parameters"] = {"binary_data_size": len(data)}
            tail.append(data)
        else:
            output["data"] = to_json(name, datatype, math.prod(shape), data)
        outputs.append(output)
    document: dict[str, Any] = {"id": plan.request_id} if plan.request_id else {}
    document["model_name"] = plan.spec.name
    document["model_version"] = str(reply.version)
    if reply.parameters:
        document["parameters"] = exactly(reply.parameters)
    document["outputs"] = outputs
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # Possibly a NaN. Looking afterwards is cheaper than looking first.
        for output in outputs:
            if "data" in output:
                output["data"] = exactly(output["data"])
        text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    return EncodedReply(b"".join([text, *tail]), len(text)) if tail else EncodedReply(text)
