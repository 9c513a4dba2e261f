"""Inputs that do not come through shared memory: blank, from a file, or copied."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import Shape
from shoal.errors import ShoalError
from shoal.ipc.shm.tensors import DTYPES, Array, datatype_of, join_bytes, read_array


def blank(datatype: str, shape: Shape) -> Array:
    """Zeros, or empty strings."""
    dtype = DTYPES[datatype]
    return read_only(np.full(shape, b"", dtype) if datatype == BYTES else np.zeros(shape, dtype))


def from_file(directory: Path, file: str, name: str, datatype: str, shape: Shape) -> Array:
    """The input `name`, from `file` in the model's folder. It is in a tensor's binary form."""
    try:
        data = (directory / file).read_bytes()
    except OSError as error:
        raise ShoalError(f"cannot read {file}: {error.strerror}") from error
    needed_bytes = math.prod(shape) * DATATYPES[datatype].size_bytes
    if len(data) < needed_bytes:
        raise ShoalError(f"{file} has {len(data)} bytes, but input {name!r} needs {needed_bytes}")
    try:
        return read_only(read_array(data, datatype, shape))
    except ValueError as error:
        raise ShoalError(f"{file} is not length-prefixed BYTES data: {error}") from error


def as_received(data: ArrayLike) -> Array:
    """A copy of `data`, in which any text has become objects of `bytes`."""
    array = np.asarray(data)
    datatype = datatype_of(array)
    if datatype == BYTES:
        return read_array(join_bytes(array.ravel().tolist()), BYTES, array.shape)
    return array.astype(DTYPES[datatype], order="C")


def read_only(array: Array) -> Array:
    """As every input is, so that requests can share one."""
    array.flags.writeable = False
    return array
