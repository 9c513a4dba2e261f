"""The layout of a tensor in shared memory, which is also its binary form on the wire.

Numbers are little-endian and in row-major order. Each BYTES element is a 4-byte length followed
by that many bytes.
"""

import io
import struct
from collections.abc import Iterable
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import Shape
from shoal.errors import Code, ShoalError

Array = NDArray[Any]


def _bfloat16() -> np.dtype[Any]:
    """Return the dtype for BF16, which NumPy itself lacks.

    In a model's own environment, ml_dtypes may be missing, or built for another NumPy. BF16 is then
    two opaque bytes, which can be passed on but cannot be mistaken for a number.
    """
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    except Exception:
        dtype = np.dtype([("bf16_needs_ml_dtypes", "u1"), ("high_byte", "u1")])
    return dtype


DTYPES: Final[dict[str, np.dtype[Any]]] = {
    name: _bfloat16() if name == "BF16" else np.dtype(datatype.numpy_name)
    for name, datatype in DATATYPES.items()
}
_DATATYPE_OF: Final = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH: Final = struct.Struct("<I")


def datatype_of(array: Array) -> str:
    """Return Triton's name for an array's type, whatever its byte order. Strings are BYTES."""
    if datatype := _DATATYPE_OF.get(array.dtype):
        return datatype
    if array.dtype.kind in "SUT":
        return BYTES
    if datatype := _DATATYPE_OF.get(array.dtype.newbyteorder("<")):
        return datatype
    raise ShoalError(f"NumPy's {array.dtype} is not a tensor datatype", Code.INTERNAL)


def join_bytes(elements: Iterable[object]) -> bytes:
    """Lay out a BYTES tensor. An element that is not `bytes` becomes the UTF-8 of its `str`."""
    framed = io.BytesIO()  # Joining a list would take 250 bytes for each element.
    write = framed.write
    for element in elements:
        raw = element if isinstance(element, bytes) else str(element).encode()
        write(_LENGTH.pack(len(raw)))
        write(raw)
    return framed.getvalue()


def split_bytes(data: bytes | memoryview, count: int) -> list[bytes]:
    """Undo `join_bytes`. Raises ValueError unless `data` is exactly `count` elements."""
    data = bytes(data)
    elements = []
    end = 0
    try:
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            elements.append(data[start:end])
    except struct.error:
        end = -1
    if end != len(data):
        raise _misfit(data, count)
    return elements


def check_bytes(data: bytes | memoryview, count: int) -> None:
    """Raise as `split_bytes` would, without copying any element."""
    end = 0
    try:
        for _ in range(count):
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
    except struct.error:
        end = -1
    if end != len(data):
        raise _misfit(data, count)


def _misfit(data: bytes | memoryview, count: int) -> ValueError:
    """Find where data that is not exactly `count` elements goes wrong."""
    end = 0
    for index in range(count):
        start = end + _LENGTH.size
        if start > len(data):
            return ValueError(f"the data ends after {index} of {count} elements")
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            return ValueError(
                f"element {index} declares {end - start} bytes, but {len(data) - start} are left"
            )
    return ValueError(f"{len(data) - end} bytes are left over after {count} elements")


def read_array(data: bytes | memoryview, datatype: str, shape: Shape) -> Array:
    """View `data` as an array. BYTES are copied, into an object array of `bytes`."""
    if datatype != BYTES:
        return np.ndarray(shape, DTYPES[datatype], data)
    array = np.empty(shape, object)
    array.reshape(-1)[:] = split_bytes(data, array.size)
    return array
