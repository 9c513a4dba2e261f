"""Converts between NumPy's arrays and torch's values, in host memory."""

import warnings
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import DTYPES, Array

TORCH_DTYPES: Final = {
    name: getattr(torch, datatype.numpy_name)
    for name, datatype in DATATYPES.items()
    if name != BYTES
}
DATATYPE_OF: Final = {dtype: name for name, dtype in TORCH_DTYPES.items()}

# torch warns of read-only arrays, but the tensors from `bytes_of` are never written to.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def bytes_of(array: Array) -> Any:
    """Return a tensor that views the array's bytes, so that neither alignment nor dtype matters."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


def as_array(tensor: Any) -> Array:
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(DTYPES["BF16"])
    return np.asarray(tensor.numpy())


def as_strings(name: str, pieces: Sequence[Array]) -> list[str]:
    try:
        return [element.decode() for piece in pieces for element in piece.flat]
    except UnicodeDecodeError:
        problem = "has an element that is not UTF-8, which a PyTorch string must be"
        raise ShoalError(f"input {name!r} {problem}", Code.INVALID_ARG) from None


def is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(element, str) for element in value)
