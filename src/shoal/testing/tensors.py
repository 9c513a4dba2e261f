"""Gives arrays the forms that they would have after a trip through the server."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from shoal.config.model import ModelSpec
from shoal.config.request_checks import RequestChecker
from shoal.config.shapes import reshape
from shoal.errors import ShoalError
from shoal.ipc.messages.inference import Infer, RequestDetails, TensorRef
from shoal.ipc.shm.tensors import DTYPES, Array, datatype_of
from shoal.workers.backends import Request, Response
from shoal.workers.backends.interface import Parameter
from shoal.workers.execution.local_inputs import as_received
from shoal.workers.outputs.checks import OutputShapes

Inputs = Mapping[str, ArrayLike]


class Outputs(dict[str, Array]):
    """One response: its arrays by name, and its `parameters`."""

    def __init__(
        self, arrays: Mapping[str, Array], parameters: Mapping[str, Parameter] | None = None
    ) -> None:
        super().__init__(arrays)
        self.parameters = dict(parameters or {})


def describe(arrays: Mapping[str, Array]) -> list[TensorRef]:
    """Describe the arrays as the server's checks and queues expect. They are in no block."""
    return [
        TensorRef(name, datatype_of(array), array.shape, 0, 0, array.nbytes)
        for name, array in arrays.items()
    ]


def to_request(spec: ModelSpec, inputs: Inputs, outputs: Sequence[str]) -> Request:
    """Check a request as a frontend does. Lists take the datatype of their input."""
    checker = RequestChecker(spec)
    arrays = {}
    for name, data in inputs.items():
        if name in checker.inputs and not isinstance(data, np.ndarray):
            data = _converted(name, data, checker.inputs[name].datatype)
        arrays[name] = as_received(data)
    rows = checker.check_inputs(describe(arrays))
    checker.check_outputs(outputs)
    for name, array in arrays.items():
        declared = checker.inputs[name]
        if declared.reshape is not None:
            arrays[name] = array.reshape(reshape(array.shape, declared.dims, declared.reshape))
        arrays[name].flags.writeable = False
    return Request(arrays, outputs or list(checker.outputs), rows)


def to_infer(request: Request) -> Infer:
    """Return the message by which the scheduler would know the request."""
    details = RequestDetails(correlation_id=request.correlation_id, flags=request.flags)
    return Infer(0, 0, request.rows, 0, describe(request.inputs), details=details)


def _converted(name: str, data: ArrayLike, datatype: str) -> Array:
    """Convert a list to an array. As in the server, a number that does not fit is an error."""
    dtype = DTYPES[datatype]
    if dtype.hasobject:
        return np.array(data, dtype)
    refusal = ShoalError(f"input {name!r} has a value that {datatype} cannot hold")
    given = np.array(data, object)
    try:
        with np.errstate(over="ignore"):
            array = np.array(data, dtype)
    except (OverflowError, ValueError):
        raise refusal from None
    if dtype.kind in "biu":
        changed = array.astype(object) != given
    else:
        changed = np.isinf(array) & ~np.isinf(given.astype(float))
    if np.any(changed):
        raise refusal
    return array


def to_outputs(spec: ModelSpec, request: Request, response: Response) -> Outputs:
    """Return what the client gets, with a warning for an output that is not as declared."""
    shapes = OutputShapes(spec, lambda name, problem: warnings.warn(problem, stacklevel=2))
    arrays = {}
    declared = {tensor.name: tensor for tensor in spec.outputs}
    for name in filter(request.outputs.__contains__, response.outputs):
        array = as_received(response.outputs[name])
        shape = shapes.for_client(declared[name], datatype_of(array), array.shape, request.rows)
        arrays[name] = array.reshape(shape)
    return Outputs(arrays, response.parameters)
