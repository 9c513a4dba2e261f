"""Conversions between NumPy's types and Triton's names and numbers for them."""

from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike

from shoal.config.datatypes import DATATYPES
from shoal.errors import ShoalError
from shoal.ipc.shm.tensors import DTYPES, Array, datatype_of, join_bytes

# Triton numbers the datatypes from 1, in the order in which DATATYPES lists them.
_NUMBERS: Final = {name: number for number, name in enumerate(DATATYPES, start=1)}
_TYPES: Final[dict[int, type[Any]]] = {_NUMBERS[name]: DTYPES[name].type for name in DATATYPES}
_LENGTH_BYTES: Final = 4

TRITON_STRING_TO_NUMPY: Final[dict[str, type[Any]]] = {
    datatype.config_name: DTYPES[name].type for name, datatype in DATATYPES.items()
} | {"TYPE_BOOL": bool}


def triton_string_to_numpy(triton_type_string: str) -> type[Any]:
    """The NumPy type for a `data_type` of the model configuration, such as "TYPE_FP32"."""
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type[Any] | None:
    """The NumPy type for a number that `Tensor.triton_dtype` returned."""
    return _TYPES.get(data_type)


def numpy_to_triton_type(data_type: DTypeLike | None) -> int | None:
    if data_type is None:  # NumPy would take it for float64.
        return None
    try:
        return _NUMBERS[datatype_of(np.empty(0, data_type))]
    except ShoalError:
        return None


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    """The binary form of a BYTES tensor, or None for an array of numbers."""
    return join_bytes(input_tensor.flat) if input_tensor.dtype.kind in "OSUT" else None


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    """Undo `serialize_byte_tensor`, giving a flat object array of `bytes`."""
    data = bytes(encoded_tensor)
    elements: list[bytes] = []
    end = 0
    while end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError(f"the data ends inside element {len(elements)}")
        elements.append(data[start:end])
    return np.array(elements, dtype=object)
