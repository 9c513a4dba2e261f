"""Converts an array to another datatype, and refuses a value that would not survive that."""

from typing import Any

import numpy as np

from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import Array, datatype_of


def checked_cast(array: Array, dtype: np.dtype[Any], subject: str, code: Code) -> Array:
    """Return `array` as `dtype`, or raise a `ShoalError` with `code` that names `subject`.

    An integer must keep its value. A float may be rounded, but must not become infinite.
    """
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if array.dtype.kind not in "biu":
            changed = np.isfinite(array) & ~np.isfinite(converted)
        elif array.itemsize == 1 and dtype == np.float32:
            return converted  # 8-bit values, such as pixels, always fit in FP32.
        else:
            # The values are converted back, because comparing the two types directly would round
            # both to FP64. A value can wrap around and back again, so the signs are compared too.
            changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
            changed |= ~np.isfinite(converted)
    if changed.any():
        value, datatype = array[changed].flat[0], datatype_of(converted)
        raise ShoalError(f"{subject} has the value {value}, which {datatype} cannot hold", code)
    return converted
