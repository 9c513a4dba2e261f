"""Makes inputs that do not come through shared memory: blank ones, from a file, or copies."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import Shape
from shoal.errors import ShoalError
from shoal.ipc.shm.tensors import DTYPES, Array, datatype_of, join_bytes, read_array


def blank(datatype: str, shape: Shape) -> Array:
    """Return an input of zeros, or of empty strings."""
    dtype = DTYPES[datatype]
    return read_only(np.full(shape, b"", dtype) if datatype == BYTES else np.zeros(shape, dtype))


def from_file(directory: Path, file: str, name: str, datatype: str, shape: Shape) -> Array:
    """Read the input `name` from a file in the model's folder that holds its binary form."""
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
    """Return a copy of `data` as it would arrive from a client, with any text as `bytes`."""
    array = np.asarray(data)
    datatype = datatype_of(array)
    if datatype == BYTES:
        return read_array(join_bytes(array.ravel().tolist()), BYTES, array.shape)
    return array.astype(DTYPES[datatype], order="C")


def read_only(array: Array) -> Array:
    """Make the array read-only, as every input is, so that several requests can share it."""
    array.flags.writeable = False
    return array
