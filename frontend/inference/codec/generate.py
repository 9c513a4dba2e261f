"""Triton's generate extension: flat JSON in and out, with shapes worked out from the config."""

import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from shoal.config.model import ANY_SIZE, ModelSpec, Shape
from shoal.config.request_checks import RequestChecker
from shoal.config.shapes import fits
from shoal.errors import ShoalError, quote
from shoal.frontend.inference.codec.document import HugeNumber, WireInput, parse_json
from shoal.frontend.inference.codec.request import DecodedRequest
from shoal.frontend.inference.codec.values import flatten, from_json, to_json
from shoal.frontend.parameters import read_details
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.ipc.messages.inference import Reply


def decode_generate(
    body: bytes, forwarded: Mapping[str, str], spec: ModelSpec, checker: RequestChecker
) -> DecodedRequest:
    """Decode the body of a `/generate` request.

    A key that names one of the model's inputs is that tensor, even inside `parameters`. Any other
    key, except `id`, is a parameter.
    """
    document = parse_json(body, HugeNumber)
    if not isinstance(document, dict):
        raise ShoalError("the request must be a JSON object")
    fields = list(document.items())
    inputs = []
    parameters = {}
    request_id = ""
    for index, (key, value) in enumerate(fields):  # The loop appends the keys of `parameters`.
        outermost = index < len(document)
        if declared := checker.inputs.get(key):
            values = _flatten(value)
            shape = _shape(key, spec.client_shape(declared), len(values))
            if values is not value and isinstance(value, list):
                shape = _nested_shape(key, value, spec.client_shape(declared), shape)
            inputs.append(WireInput(key, declared.datatype, shape, values))
        elif key == "parameters" and outermost and isinstance(value, dict):
            fields += value.items()
        elif key == "parameters" and outermost and value in (None, []):
            continue  # An empty map, as Go and PHP write it.
        elif key == "id" and outermost:
            if not isinstance(value, str):
                raise ShoalError(f"'id' must be a string, not {quote(value)}")
            request_id = value
        else:
            parameters[key] = value
    rows = checker.check_inputs(inputs)
    request = DecodedRequest(inputs, [from_json(tensor) for tensor in inputs], rows)
    request.details, request.details_bytes = read_details(request_id, parameters, forwarded)
    return request


def encode_generate(model: str, request_id: str, reply: Reply, read: TensorReader) -> bytes:
    document: dict[str, Any] = {"id": request_id} if request_id else {}
    document |= {"model_name": model, "model_version": str(reply.version)}
    for key, value in (reply.parameters or {}).items():
        document.setdefault(key, msgspec.Raw(json.dumps(value)))
    for tensor in reply.outputs:
        values = to_json(tensor.name, tensor.datatype, tensor.shape, read(tensor))
        if math.prod(tensor.shape) != 1:
            document[tensor.name] = values
        else:  # One element is written without its brackets.
            document[tensor.name] = msgspec.Raw(msgspec.json.encode(values)[1:-1])
    return msgspec.json.encode(document)


def _flatten(value: object) -> list[object]:
    if not isinstance(value, list):
        return [value]
    if list not in map(type, value):
        return value
    return flatten(value, [])


def _nested_shape(name: str, value: list[object], dims: Shape, flat_shape: Shape) -> Shape:
    """Return the shape of an input that was sent as nested arrays.

    The nesting is used if it fits the model's dims. Otherwise `flat_shape`, which was worked out
    from the number of values, is used only if it differs by dimensions of size 1.
    """
    sizes: list[int] = []
    level: list[Any] = [value]
    while (kinds := set(map(type, level))) and list in kinds:
        if len(kinds) > 1 or len(set(map(len, level))) > 1:
            raise ShoalError(f"input {name!r} has arrays of different lengths or depths")
        sizes.append(len(level[0]))
        level = [item for items in level for item in items]
    shape = (*[1] * (len(dims) - len(sizes)), *sizes)
    if fits(shape, dims):
        return shape
    if [size for size in sizes if size != 1] != [size for size in flat_shape if size != 1]:
        raise ShoalError(f"input {name!r} is nested as {sizes}, which does not fit {list(dims)}")
    return flat_shape


def _shape(name: str, dims: Shape, count: int) -> Shape:
    """Return a shape with these dims for `count` values.

    The innermost variable dimension takes what the fixed ones leave, and the others are 1.
    """
    fixed = math.prod(dim for dim in dims if dim != ANY_SIZE)
    variable = [axis for axis, dim in enumerate(dims) if dim == ANY_SIZE]
    if count % fixed if variable else count != fixed:
        raise ShoalError(f"input {name!r} has {count} values, which cannot fill {list(dims)}")
    sizes = dict.fromkeys(variable, 1) | dict.fromkeys(variable[-1:], count // fixed)
    return tuple(sizes.get(axis, dim) for axis, dim in enumerate(dims))
