"""Gives arrays the forms that they would have after a trip through the server."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from shoal.config.admission import Signature
from shoal.config.model import ModelSpec, Shape
from shoal.config.shapes import fits, reshape, squeezed
from shoal.ipc.tensors import DTYPES, Array, datatype_of
from shoal.workers.backends import Request, Response
from shoal.workers.backends.interface import Parameter
from shoal.workers.made_inputs import as_received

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
    arrays = {}
    for declared in spec.outputs:
        name = declared.name
        if name not in request.outputs or name not in response.outputs:
            continue
        array = as_received(response.outputs[name])
        dims = declared.dims if declared.reshape is None else declared.reshape
        if spec.squeezes_outputs and declared.reshape is None:
            dims = squeezed(dims)
        expected = (request.rows, *dims) if spec.max_batch_size else dims
        matches = fits(array.shape, expected)
        if not matches or datatype_of(array) != declared.datatype:
            warnings.warn(
                f"output {name!r} is {datatype_of(array)} {list(array.shape)}, "
                f"but the configuration declares {declared.datatype} {list(expected)}",
                stacklevel=2,
            )
        if matches and declared.reshape is not None:
            array = array.reshape(reshape(array.shape, declared.reshape, declared.dims))
        arrays[name] = array
    return Outputs(arrays, response.parameters)
