"""msgspec, simdjson and the standard library agree with each other, and with a plain reference."""

import json
import math
import struct

import msgspec
import numpy as np

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.errors import ShoalError
from shoal.frontend.inference.codec import document
from shoal.frontend.inference.codec.document import (
    WireInput,
    WireRequest,
    parse_json,
    parse_request,
)
from shoal.frontend.inference.codec.values import from_json, to_json
from shoal.ipc.shm.tensors import DTYPES
from tests.fuzz.json_words import JSON_WORDS
from tests.fuzz.models import attempt

FLOATS = ("FP16", "BF16", "FP32", "FP64")


def body(datatype, data, more=b""):
    tensor = b'{"name":"x","datatype":"%s","shape":[2],"data":%s}' % (datatype.encode(), data)
    return b'{"inputs":[%s]%s}' % (tensor, more)


SEEDS = [
    *(body(one, b"[[1,0],[127,12]]") for one in DATATYPES if "INT" in one),
    *(body(one, b"[1.5,-2,3e-2]") for one in FLOATS),
    body("BOOL", b"[true,false]", b',"outputs":[{"name":"y","parameters":{"a":true}}]'),
    body(BYTES, rb'["a","\u00e9"]', b',"id":"7","parameters":{"a":1.5,"b":"c","d":3},"other":[1]'),
]
WORDS = [*JSON_WORDS, b'"data":[1],', b'"inputs":[],', b'"name":"n",', b'"parameters":{"a":1},']
FOUND = [
    body("INT8", b"[1]", b',"\xff":1'),  # Not UTF-8, where msgspec does not look.
    body("INT8", b"[1]", b',"ignored":"\xff"'),
    body("FP32", b"[1e400]"),  # Too large for a double. Its tensor is refused, not the document.
    *(body(one, b"[1e39]") for one in ("FP16", "BF16", "FP32")),
]


def check(data):
    exact = attempt(parse_exactly, data)
    expected = exact and meaning(exact)
    texts = [data]
    if json.detect_encoding(data).startswith("utf-8") and len(data) >= 4:
        texts.append(data + b" " * document._SMALL_BYTES)  # simdjson's turn.
    for text in texts:
        wire = attempt(parse_request, text)
        assert (wire and meaning(wire, exact)) == expected
        del wire
    for tensor in tensors_of(exact) if exact else ():
        content = content_of(tensor)
        assert content == reference(tensor.data, tensor.datatype)
        if content is not None:
            written = msgspec.json.encode(to_json("x", tensor.datatype, tensor.shape, content))
            tensor.data = json.loads(written)
            assert content_of(tensor) == content


def parse_exactly(text):
    try:
        return msgspec.convert(parse_json(text, document.HugeNumber), WireRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShoalError(ascii(error)) from None


def meaning(wire, exact=None):
    heads = [(one.name, one.datatype, one.shape, one.parameters) for one in wire.inputs]
    contents = [content_of(tensor) for tensor in tensors_of(wire, exact)]
    return repr((heads, wire.outputs, wire.parameters, wire.id)), contents


def tensors_of(wire, exact=None):
    """Each with the shape that its data fills, so that damage to the data is not just refused."""
    for tensor, known in zip(wire.inputs, (exact or wire).inputs, strict=False):
        if tensor.datatype in DATATYPES:
            yield WireInput("x", tensor.datatype, (len(leaves(known.data)),), tensor.data)


def content_of(tensor):
    content = attempt(from_json, tensor)
    return None if content is None else bytes(content)


def leaves(value):
    return [leaf for one in value for leaf in leaves(one)] if type(value) is list else [value]


def reference(data, datatype):
    try:
        return b"".join(pack(one, datatype) for one in leaves(data)) if type(data) is list else None
    except (TypeError, OverflowError, UnicodeEncodeError):
        return None


def pack(value, datatype):
    kind, size_bytes = type(value), DATATYPES[datatype].size_bytes
    if datatype == BYTES and kind is str:
        return struct.pack("<I", len(value.encode())) + value.encode()
    if datatype == "BOOL" and kind is bool:
        return bytes([value])
    if "INT" in datatype and kind is int:
        return value.to_bytes(size_bytes, "little", signed=datatype[0] == "I")
    if datatype == "BF16" and kind in (int, float):
        with np.errstate(over="ignore"):
            rounded = np.array(float(value)).astype(DTYPES[datatype])
        if math.isinf(float(rounded)) and not math.isinf(value):
            raise OverflowError
        return rounded.tobytes()
    if datatype in FLOATS and kind in (int, float):  # A finite number may not turn infinite.
        return struct.pack({2: "<e", 4: "<f", 8: "<d"}[size_bytes], float(value))
    raise TypeError
