"""Converts an input from the typed fields of `InferTensorContents` to its binary form."""

import math
from typing import Any, Final

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.errors import ShoalError
from shoal.frontend.inference.codec.document import WireInput
from shoal.frontend.inference.codec.request import Buffer
from shoal.ipc.shm.tensors import DTYPES, join_bytes

_FIELDS: Final = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    BYTES: "bytes_contents",
}
_FIXED_WIDTH: Final = ("BOOL", "FP32", "FP64")
_NARROW: Final = ("INT8", "INT16", "UINT8", "UINT16")  # Sent as 32 bits, so they may overflow.


def from_contents(tensor: WireInput, contents: Any) -> Buffer:
    datatype, subject = tensor.datatype, f"input {tensor.name!r}"
    values = _values(tensor, contents)
    count = math.prod(tensor.shape)
    if len(values) != count:
        raise ShoalError(
            f"{subject} has {len(values)} values, but its shape {list(tensor.shape)} needs {count}"
        )
    if not count:
        return b""
    if datatype == BYTES:
        return join_bytes(values)
    dtype = DTYPES[datatype]
    if datatype in _FIXED_WIDTH:
        # protobuf packs these in exactly the binary form, so no Python object is made for a value.
        contents.DiscardUnknownFields()
        return memoryview(contents.SerializeToString())[-count * dtype.itemsize :]
    if datatype not in _NARROW:
        return np.fromiter(values, dtype, count).view(np.uint8).data
    numbers, limits = np.fromiter(values, np.int64, count), np.iinfo(dtype)
    for value in (numbers.min(), numbers.max()):
        if not limits.min <= value <= limits.max:
            raise ShoalError(
                f"{subject} has the value {value}, "
                f"but {datatype} holds {limits.min} to {limits.max}"
            )
    return numbers.astype(dtype).view(np.uint8).data


def _values(tensor: WireInput, contents: Any) -> Any:
    """Return the input's values, which must be in the field that belongs to its datatype."""
    wanted = _FIELDS.get(tensor.datatype, "raw_input_contents")
    given = contents.ListFields()
    for field, _ in given:
        if field.name != wanted:
            raise ShoalError(
                f"input {tensor.name!r} is {tensor.datatype}, "
                f"so its values go in {wanted}, not in {field.name}"
            )
    return given[0][1] if given else ()
