"""The models that fuzzed requests are checked against, and what any accepted request must obey."""

import math
import struct

import msgspec

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ModelSpec, TensorSpec
from shoal.config.shapes import fits
from shoal.errors import Code, ShoalError
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.statuses import error_reply
from shoal.ipc.messages.catalog import VersionEntry
from shoal.ipc.messages.inference import RequestDetails


def target(name, inputs, outputs, max_batch_size=0, **fields):
    spec = ModelSpec(name, "python", max_batch_size, tuple(inputs), tuple(outputs), **fields)
    return TargetVersion(VersionEntry(1, 1, spec))


def echoing(name, inputs, max_batch_size=0):
    outputs = [TensorSpec(f"out_{one.name}", one.datatype, one.dims) for one in inputs]
    return target(name, inputs, outputs, max_batch_size)


ECHO = echoing("echo", [TensorSpec(one, one, (-1,), optional=True) for one in DATATYPES])
BATCHED = echoing("batched", [TensorSpec("x", "FP32", (2, -1)), TensorSpec("s", BYTES, (1,))], 4)
SINGLE = echoing("single", [TensorSpec("x", "INT16", (-1, 2))], 4)
TEXT = echoing("text", [TensorSpec("s", BYTES, (1,))])
MODELS = (ECHO, BATCHED, SINGLE, TEXT)


def attempt(function, *arguments):
    """The result, or None after a refusal that blames the request. Anything else escapes."""
    try:
        return function(*arguments)
    except ShoalError as error:
        assert error.code is not Code.INTERNAL, error.message
        assert error.message.encode()  # gRPC and the log need it to be valid Unicode.
        assert len(error_reply(error, "/v1").body) < 8192, "the error repeats the request"
        return None


def elements_of(data):
    """The reference for BYTES framing. None if the last element is cut short."""
    data, elements = bytes(data), []
    while data:
        if len(data) < 4 or len(data) < (end := 4 + struct.unpack("<I", data[:4])[0]):
            return None
        elements.append(data[4:end])
        data = data[end:]
    return elements


def assert_fit_for_a_worker(request, model):
    """A worker trusts all of this, and the scheduler drops a frontend whose frame is malformed."""
    spec = model.spec
    names = [tensor.name for tensor in request.inputs]
    assert len(set(names)) == len(names)
    assert {one.name for one in spec.inputs if not one.optional} <= set(names)
    for tensor, content in zip(request.inputs, request.contents, strict=True):
        declared, count = model.checker.inputs[tensor.name], math.prod(tensor.shape)
        assert tensor.datatype == declared.datatype
        assert fits(tensor.shape, spec.client_shape(declared))
        assert min(tensor.shape) >= 0
        if spec.max_batch_size:
            assert 0 < tensor.shape[0] == request.rows <= spec.max_batch_size
        if tensor.datatype == BYTES:
            assert len(elements_of(content)) == count
        else:
            assert len(bytes(content)) == len(content)
            assert len(content) == count * DATATYPES[tensor.datatype].size_bytes
    assert set(request.outputs or ()) <= set(model.checker.outputs)
    if request.details:
        packed = msgspec.msgpack.encode(request.details)
        assert repr(msgspec.msgpack.decode(packed, type=RequestDetails)) == repr(request.details)
