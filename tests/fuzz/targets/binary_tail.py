"""An /infer body: its JSON, a newline if there is a tail, and the tail."""

import json
import math

from shoal.frontend.inference.codec.reply import ReplyPlan, encode_reply
from shoal.frontend.inference.codec.request import decode_request, read_json_length
from shoal.ipc.messages.inference import Reply, TensorRef
from tests.fuzz.json_words import JSON_WORDS
from tests.fuzz.models import MODELS, assert_fit_for_a_worker, attempt


def binary(name, datatype, shape, size_bytes):
    parameters = {"binary_data_size": size_bytes}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


def body(tail, *inputs, **fields):
    return json.dumps({"inputs": inputs, **fields}, separators=(",", ":")).encode() + b"\n" + tail


SEEDS = [
    body(b"abcdef", binary("UINT8", "UINT8", [2], 2), binary("FP16", "FP16", [2], 4), id="7"),
    body(
        b"\1\0\0\0a\0\0\0\0",
        {"name": "BOOL", "datatype": "BOOL", "shape": [1], "data": [True]},
        binary("BYTES", "BYTES", [2], 9),
        parameters={"binary_data_output": True, "priority": 1, "sequence_id": "s", "own": 0.5},
    ),
    body(b"12345678\0\0\0\0", binary("x", "FP32", [1, 2, 1], 8), binary("s", "BYTES", [1, 1], 4)),
    body(
        b"12345678",
        binary("x", "INT16", [1, 2, 2], 8),
        outputs=[{"name": "out_x", "parameters": {"classification": 2, "binary_data": True}}],
    ),
    body(b"", binary("x", "INT16", [2, 0, 2], 0), outputs=[{"name": "out_x"}]),
    b"\nraw body",
]
WORDS = [
    *JSON_WORDS,
    *(b"\0\0\0\0", b"\xff\xff\xff\xff", b'"data":[],', b'"timeout":1,', b'"sequence_start":true,'),
    *(b'"shared_memory_region":"r",', b'"shared_memory_byte_size":4,', b'"classification":1,'),
]
FOUND = []


def check(data):
    text, newline, tail = data.partition(b"\n")
    whole, json_length = text + tail, len(text) if newline else None
    declared = attempt(read_json_length, tail[:24].decode("latin-1"), len(whole))
    assert declared is None or 0 <= declared == int(tail[:24].decode("latin-1").strip())
    for model in MODELS:
        request = attempt(decode_request, whole, json_length, {}, model.spec, model.checker)
        if request is None:
            continue
        assert_fit_for_a_worker(request, model)
        if request.tail_offset is not None:
            assert b"".join(request.contents) == whole[request.tail_offset :]
        if text:
            pairs = zip(request.inputs, request.contents, strict=True)
            assert b"".join(content for one, content in pairs if is_binary(one.parameters)) == tail
        check_echo(request, model)


def is_binary(parameters):
    return "binary_data_size" in (parameters or {})


def check_echo(request, model):
    """A reply's JSON accounts for every byte of its tail."""
    outputs = [
        TensorRef(f"out_{one.name}", one.datatype, one.shape, index, 0, 0)
        for index, one in enumerate(request.inputs)
        if not request.outputs or f"out_{one.name}" in request.outputs
    ]
    plan = ReplyPlan(model.spec, "", request.outputs, request.default_form)
    reply = attempt(encode_reply, Reply(1, outputs), plan, lambda one: request.contents[one.block])
    if reply is None:
        return
    position = reply.json_length or len(reply.body)
    for output in json.loads(reply.body[:position])["outputs"]:
        if is_binary(output.get("parameters")):
            position += output["parameters"]["binary_data_size"]
        else:
            assert len(output["data"]) == math.prod(output["shape"])
    assert position == len(reply.body)
