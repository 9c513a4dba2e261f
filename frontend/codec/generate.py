"""Triton's generate extension: flat JSON in and out, with shapes worked out from the config."""

import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from shoal.config.admission import Signature
from shoal.config.errors import ShoalError
from shoal.config.logs import quote
from shoal.config.model import ANY_SIZE, ModelSpec, Shape
from shoal.frontend.codec.document import WireInput, parse_json
from shoal.frontend.codec.request import DecodedRequest
from shoal.frontend.codec.values import from_json, to_json
from shoal.frontend.parameters import read_details
from shoal.frontend.session import Reader
from shoal.ipc.messages import Reply


def decode_generate(
    body: bytes, forwarded: Mapping[str, str], spec: ModelSpec, signature: Signature
) -> DecodedRequest:
    """A key that names an input is that tensor, inside `parameters` too. Others are parameters."""
    document = parse_json(body)
    if not isinstance(document, dict):
        raise ShoalError("the request must be a JSON object")
    fields = list(document.items())
    inputs = []
    parameters = {}
    request_id = ""
    for index, (key, value) in enumerate(fields):  # Grows by the keys of `parameters`.
        outermost = index < len(document)
        if declared := signature.inputs.get(key):
            values = _flatten(value)
            shape = _shape(key, spec.client_shape(declared), len(values))
            inputs.append(WireInput(key, declared.datatype, shape, values))
        elif key == "parameters" and outermost and isinstance(value, dict):
            fields += value.items()
        elif key == "id" and outermost:
            if not isinstance(value, str):
                raise ShoalError(f"'id' must be a string, not {quote(value)}")
            request_id = value
        else:
            parameters[key] = value
    rows = signature.check_inputs(inputs)
    request = DecodedRequest(inputs, [from_json(tensor) for tensor in inputs], rows)
    request.details, request.details_bytes = read_details(request_id, parameters, forwarded)
    return request


def encode_generate(model: str, request_id: str, reply: Reply, read: Reader) -> bytes:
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
    return [leaf for item in value for leaf in _flatten(item)]


def _shape(name: str, dims: Shape, count: int) -> Shape:
    """The innermost variable dimension takes what the fixed ones leave, and the others are 1."""
    fixed = math.prod(dim for dim in dims if dim != ANY_SIZE)
    variable = [axis for axis, dim in enumerate(dims) if dim == ANY_SIZE]
    if count % fixed if variable else count != fixed:
        raise ShoalError(f"input {name!r} has {count} values, which cannot fill {list(dims)}")
    sizes = dict.fromkeys(variable, 1) | dict.fromkeys(variable[-1:], count // fixed)
    return tuple(sizes.get(axis, dim) for axis, dim in enumerate(dims))
