"""Turns the outputs that ONNX Runtime gives as lists into tensors, with the list as first axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.onnx.graph_file import Label
from shoal.workers.backends.signature import ModelTensor


def stack_tensors(output: ModelTensor, tensors: Sequence[Array]) -> Array:
    if not tensors:
        shape = [0, *(max(size, 0) for size in output.shape[1:])]
        return np.empty(shape, DTYPES[output.require_datatype()])
    first = tensors[0].shape
    if (other := next((one for one in tensors if one.shape != first), None)) is not None:
        raise ShoalError(
            f"output {output.name!r} is a sequence whose tensors differ in shape, such as "
            f"{list(first)} and {list(other.shape)}, so it cannot be sent as one tensor",
            Code.INTERNAL,
        )
    return np.stack(tensors)


def stack_maps(
    output: ModelTensor, labels: Sequence[Label], maps: Sequence[Mapping[Label, Any]]
) -> Array:
    """A row for each map, and a column for each label."""
    rows = [[one[label] for label in labels] for one in maps]
    return np.array(rows, DTYPES[output.require_datatype()]).reshape(len(maps), len(labels))
