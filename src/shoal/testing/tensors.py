"""Gives arrays the forms that they would have after a trip through the server."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from shoal.config.admission import Signature
from shoal.config.model import ModelSpec, Shape
from shoal.config.shapes import reshape
from shoal.ipc.tensors import DTYPES, Array, datatype_of
from shoal.workers.backends import Request, Response
from shoal.workers.backends.interface import Parameter
from shoal.workers.made_inputs import as_received
from shoal.workers.output_shapes import OutputShapes

Inputs = Mapping[str, ArrayLike]


class Outputs(dict[str, Array]):
    """One response: its arrays by name, and its `parameters`."""

    def __init__(
        self, arrays: Mapping[str, Array], parameters: Mapping[str, Parameter] | None = None
    ) -> None:
        super().__init__(arrays)
        self.parameters = dict(parameters or {})


class _Described(Struct):
    name: str
    datatype: str
    shape: Shape


def to_request(spec: ModelSpec, inputs: Inputs, outputs: Sequence[str]) -> Request:
    """Check a request as a frontend does. Lists take the datatype of their input."""
    signature = Signature(spec)
    arrays = {}
    for name, data in inputs.items():
        if name in signature.inputs and not isinstance(data, np.ndarray):
            data = np.array(data, DTYPES[signature.inputs[name].datatype])
        arrays[name] = as_received(data)
    described = [_Described(name, datatype_of(one), one.shape) for name, one in arrays.items()]
    rows = signature.check_inputs(described)
    signature.check_outputs(outputs)
    for name, array in arrays.items():
        declared = signature.inputs[name]
        if declared.reshape is not None:
            arrays[name] = array.reshape(reshape(array.shape, declared.dims, declared.reshape))
        arrays[name].flags.writeable = False
    return Request(arrays, outputs or list(signature.outputs), rows)


def to_outputs(spec: ModelSpec, request: Request, response: Response) -> Outputs:
    """As the server does, pass on with a warning an output that is not what was declared."""
    shapes = OutputShapes(spec, lambda name, problem: warnings.warn(problem, stacklevel=2))
    arrays = {}
    for declared in spec.outputs:
        name = declared.name
        if name not in request.outputs or name not in response.outputs:
            continue
        array = as_received(response.outputs[name])
        shape = shapes.for_client(declared, datatype_of(array), array.shape, request.rows)
        arrays[name] = array.reshape(shape)
    return Outputs(arrays, response.parameters)
