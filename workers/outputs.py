"""Checks a response's outputs against the model's configuration, and writes them to a block."""

from collections.abc import Callable, Sequence
from typing import Final

import msgspec
import numpy as np

from shoal.config.datatypes import BYTES
from shoal.config.errors import Code, ShoalError
from shoal.config.model import ModelSpec, Shape, TensorSpec
from shoal.config.shapes import fits, reshape
from shoal.ipc.arena import Arena
from shoal.ipc.blocks import ALIGNMENT_BYTES
from shoal.ipc.messages import MAX_DETAILS_BYTES, Parameter, Tensor, Warn
from shoal.ipc.tensors import DTYPES, Array, datatype_of, join_bytes

_PADDING: Final = ALIGNMENT_BYTES - 1
_SMALL_BYTES: Final = 4096  # Up to here, copying twice is quicker than making another array.


class OutputWriter:
    def __init__(
        self, spec: ModelSpec, arena: Arena, strict: bool, warn: Callable[[Warn], None]
    ) -> None:
        self._declared = {tensor.name: tensor for tensor in spec.outputs}
        self._batched = spec.max_batch_size > 0
        self._arena = arena
        self._strict = strict
        self._warn = warn
        self._warned: set[str] = set()

    def write(self, arrays: dict[str, Array], wanted: Sequence[str], rows: int) -> list[Tensor]:
        tensors = []
        contents = []
        size_bytes = 0
        for name in wanted:
            array = arrays.get(name)
            if array is None:
                continue
            declared = self._declared[name]
            datatype, shape = declared.datatype, array.shape
            if array.dtype is not DTYPES[datatype] or datatype == BYTES:
                datatype, array = _binary_form(array)
            # Most outputs are exactly as declared, and need no closer look.
            exact = shape == ((rows, *declared.dims) if self._batched else declared.dims)
            if not exact or datatype != declared.datatype or declared.reshape is not None:
                shape = self._client_shape(declared, datatype, shape, rows)
            contents.append(array)
            offset = (size_bytes + _PADDING) & ~_PADDING
            tensors.append(Tensor(name, datatype, shape, 0, offset, array.nbytes))
            size_bytes = offset + array.nbytes
        if tensors:
            block = self._arena.allocate(size_bytes)
            for index, tensor in enumerate(tensors):
                array, offset = contents[index], tensor.offset
                tensor.block = block.id
                if tensor.size_bytes <= _SMALL_BYTES:
                    block.view[offset : offset + tensor.size_bytes] = array.tobytes()
                else:
                    np.ndarray(array.shape, array.dtype, block.view, offset)[...] = array
        return tensors

    def sendable(self, parameters: dict[str, Parameter]) -> dict[str, Parameter]:
        """Return a response's parameters if a message can carry them."""
        try:
            encoded = msgspec.msgpack.encode(parameters)
            if len(encoded) > MAX_DETAILS_BYTES:
                raise ValueError(f"they take more than {MAX_DETAILS_BYTES} bytes")
            return msgspec.msgpack.decode(encoded, type=dict[str, Parameter])
        except (TypeError, ValueError, OverflowError, msgspec.DecodeError) as error:
            message = f"the response's parameters cannot be sent: {error}"
            raise ShoalError(message, Code.INTERNAL) from error

    def _client_shape(self, declared: TensorSpec, datatype: str, shape: Shape, rows: int) -> Shape:
        dims = declared.dims if declared.reshape is None else declared.reshape
        expected = (rows, *dims) if self._batched else dims
        matches = fits(shape, expected)
        if not matches or datatype != declared.datatype:
            self._mismatch(
                declared.name,
                f"output {declared.name!r} is {datatype} {list(shape)}, "
                f"but the configuration declares {declared.datatype} {list(expected)}",
            )
        if matches and declared.reshape is not None:
            return reshape(shape, declared.reshape, declared.dims)
        return shape

    def _mismatch(self, name: str, text: str) -> None:
        if self._strict:
            raise ShoalError(text, Code.INTERNAL)
        if name not in self._warned:
            self._warned.add(name)
            outcome = "it is passed on as it is (--strict-outputs would refuse it)"
            self._warn(Warn(f"output {name}", f"{text}; {outcome}"))


def _binary_form(array: Array) -> tuple[str, Array]:
    datatype = datatype_of(array)
    if datatype == BYTES:
        return datatype, np.frombuffer(join_bytes(array.ravel().tolist()), np.uint8)
    return datatype, array.astype(DTYPES[datatype], copy=False)  # It may have been big-endian.
