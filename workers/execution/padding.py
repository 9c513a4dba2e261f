"""Length buckets: pads a batch's inputs to one length, and trims its outputs back."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from shoal.config.model import Shape
from shoal.config.scheduling import Padding
from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.interface import Request, Response
from shoal.workers.execution.local_inputs import read_only


def pad(padding: Padding, requests: Sequence[Request]) -> list[Request]:
    """Pad each input to the longest of that name in the batch. The longest is not copied."""
    axis = padding.axis
    padded = [replace(request, inputs=dict(request.inputs)) for request in requests]
    for name, value in padding.values.items():
        holders = [request.inputs for request in padded if name in request.inputs]
        longest = max((inputs[name].shape[axis] for inputs in holders), default=0)
        for inputs in holders:
            if inputs[name].shape[axis] < longest:
                inputs[name] = _extended(inputs[name], axis, longest, value)
    return padded


def trim(
    padding: Padding, response: Response, wanted: Collection[str], shapes: Mapping[str, Shape]
) -> Response:
    """Cut the wanted outputs back to their inputs' lengths, which `shapes` has before padding."""
    axis, outputs = padding.axis, dict(response.outputs)
    for name, source in padding.trimmed.items():
        if name not in wanted or name not in outputs:
            continue
        array, length = outputs[name], shapes[source][axis]
        if array.ndim <= axis or array.shape[axis] < length:
            raise ShoalError(
                f"output {name!r} has shape {list(array.shape)}, so axis {axis} cannot be "
                f"trimmed to {length}, the length of input {source!r}",
                Code.INTERNAL,
            )
        outputs[name] = _head(array, axis, length)
    return Response(outputs, response.parameters)


def _extended(array: Array, axis: int, length: int, value: object) -> Array:
    longer = np.empty((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    longer.fill(value.encode() if isinstance(value, str) else value)
    _head(longer, axis, array.shape[axis])[...] = array
    return read_only(longer)


def _head(array: Array, axis: int, length: int) -> Array:
    return array[(slice(None),) * axis + (slice(length),)]
