"""Checks a request's tensors against a model's spec, whether a client or another model sent it."""

import math
from collections.abc import Collection, Sequence
from typing import Final, Protocol

from msgspec import Struct

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ModelSpec, Shape, TensorSpec
from shoal.config.shapes import fits
from shoal.errors import ShoalError, did_you_mean, quote

# The limit on the product of a tensor's dimensions. Dimensions of size 0 are left out of the
# product, because they would hide an overflow in the others.
MAX_ELEMENTS: Final = 1 << 53
# The limit for BYTES is lower, since each element becomes a Python object.
MAX_BYTES_ELEMENTS: Final = 1 << 22
MAX_PIECES: Final = 4096  # The most pieces that an oversized request may be split into.


class TensorHeader(Protocol):
    """Any object that describes a tensor of a request. The checks never look at the data."""

    name: str
    datatype: str
    shape: Shape


class _BatchedShapeTensor(Struct):
    """The header of a shape tensor, as it would be if it had a batch dimension."""

    name: str
    datatype: str
    shape: Shape


class RequestChecker:
    """Checks the requests for one model version. Every check raises `ShoalError` on a mismatch."""

    def __init__(self, spec: ModelSpec) -> None:
        self.inputs = {tensor.name: tensor for tensor in spec.inputs}
        self.outputs = {tensor.name: tensor for tensor in spec.outputs}
        self._spec = spec
        self._model = f"model {spec.name!r}"
        self._max_rows = min(spec.max_batch_size, 1) if spec.sequences else spec.max_batch_size
        self._shape_inputs = {
            one.name: one.dims for one in spec.inputs if one.is_shape and spec.max_batch_size
        }

    def check_inputs(self, inputs: Sequence[TensorHeader]) -> int:
        """Check the inputs' names, datatypes and shapes. Return the number of rows."""
        rows = 1
        names = set()
        if self._shape_inputs:
            inputs = self._with_batched_shape_tensors(inputs)
        for tensor in inputs:
            name, dims = tensor.name, tensor.shape
            declared = self.inputs.get(name)
            if declared is None:
                raise self._unknown("input", name, self.inputs)
            if name in names:
                raise ShoalError(f"input {name!r} is given twice")
            names.add(name)
            if tensor.datatype != declared.datatype:
                raise self._wrong_datatype(tensor, declared)
            if self._max_rows:
                dims = dims[1:]
            if dims != declared.dims:  # Equal is the usual case, and needs no more checks.
                self._check_variable(tensor, dims, declared)
            if self._max_rows:
                rows = inputs[0].shape[0]
                if tensor.shape[0] != rows or not 0 < rows <= self._max_rows:
                    self._check_oversized(tensor, inputs[0])
        if len(names) < len(self.inputs):
            missing = [n for n, one in self.inputs.items() if n not in names and not one.optional]
            if missing:
                raise ShoalError(f"{self._model} needs input {', '.join(map(repr, missing))}")
        return rows

    def check_outputs(self, names: Sequence[str]) -> None:
        for index, name in enumerate(names):
            if name not in self.outputs:
                raise self._unknown("output", name, self.outputs)
            if names.index(name) < index:
                raise ShoalError(f"output {name!r} is asked for twice")

    def _with_batched_shape_tensors(self, inputs: Sequence[TensorHeader]) -> list[TensorHeader]:
        """Add a batch dimension to shape tensors that lack one, so that the usual checks apply.

        A client may send a shape tensor with just its `dims`, or with one more value for the rows.
        """
        bare = {
            one.name: dims
            for one in inputs
            if (dims := self._shape_inputs.get(one.name)) and one.shape in (dims, (dims[0] + 1,))
        }
        rows = next((one.shape[:1] for one in inputs if one.name not in bare), ()) or (1,)
        return [
            _BatchedShapeTensor(one.name, one.datatype, rows + bare[one.name])
            if one.name in bare
            else one
            for one in inputs
        ]

    def _check_variable(self, tensor: TensorHeader, dims: Shape, declared: TensorSpec) -> None:
        if not fits(dims, declared.dims):
            expected = list(self._spec.client_shape(declared))
            hint = ", where the first dimension is the batch" if self._max_rows else ""
            raise ShoalError(
                f"input {tensor.name!r} has shape {quote(list(tensor.shape))}, "
                f"but {self._model} expects {expected}{hint}"
            )
        self._check_elements(tensor)

    def _check_elements(self, tensor: TensorHeader) -> None:
        limit = MAX_BYTES_ELEMENTS if tensor.datatype == BYTES else MAX_ELEMENTS
        if math.prod(filter(None, tensor.shape)) > limit:
            raise ShoalError(
                f"input {tensor.name!r} has shape {list(tensor.shape)}, which is too large: "
                f"its dimensions may multiply to {limit} at most"
            )

    def _check_oversized(self, tensor: TensorHeader, first: TensorHeader) -> None:
        """Check a number of rows that does not fit one batch, or that differs between inputs.

        This passes only if the request is too large for a batch and the model splits such requests.
        """
        rows, splits = tensor.shape[0], self._spec.splits_oversized
        if rows != first.shape[0]:
            raise ShoalError(
                f"input {tensor.name!r} has batch size {rows}, "
                f"but input {first.name!r} has batch size {first.shape[0]}"
            )
        if self._spec.sequences:
            raise ShoalError(
                f"a request of a sequence has batch size 1, and input {tensor.name!r} has {rows}"
            )
        most = self._max_rows * (MAX_PIECES if splits else 1)
        if not 0 < rows <= most:
            why = f": it splits a request into at most {MAX_PIECES} pieces of max_batch_size rows"
            raise ShoalError(
                f"input {tensor.name!r} has batch size {rows}, "
                f"but {self._model} takes batch sizes from 1 to {most}{why if splits else ''}"
            )
        self._check_elements(tensor)

    def _wrong_datatype(self, tensor: TensorHeader, declared: TensorSpec) -> ShoalError:
        given = "datatype" if tensor.datatype in DATATYPES else "the unknown datatype"
        return ShoalError(
            f"input {tensor.name!r} has {given} {quote(tensor.datatype)}, "
            f"but {self._model} expects {declared.datatype!r}"
        )

    def _unknown(self, kind: str, name: str, known: Collection[str]) -> ShoalError:
        hint = did_you_mean(name, known) or f"its {kind}s are {quote(list(known))}"
        return ShoalError(f"{self._model} has no {kind} {quote(name)}; {hint}")
