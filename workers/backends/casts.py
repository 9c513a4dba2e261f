"""Converts an array to another datatype, and refuses a value that would not survive that."""

from typing import Any

import numpy as np

from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import Array, datatype_of


def checked_cast(array: Array, dtype: np.dtype[Any], subject: str, code: Code) -> Array:
    """An integer must stay the same. A float may be rounded, but must not become infinite."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if array.dtype.kind not in "biu":
            changed = np.isfinite(array) & ~np.isfinite(converted)
        elif array.itemsize == 1 and dtype == np.float32:  # Images, which always fit.
            return converted
        else:
            # Comparing the two directly would round both to FP64. A sign can wrap there and back.
            changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
            changed |= ~np.isfinite(converted)
    if changed.any():
        value, datatype = array[changed].flat[0], datatype_of(converted)
        raise ShoalError(f"{subject} has the value {value}, which {datatype} cannot hold", code)
    return converted
