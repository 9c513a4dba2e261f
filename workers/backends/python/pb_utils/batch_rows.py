"""Catches a model that joins a batch's inputs, and gives the undivided result to each request.

Every client would get the others' rows. But as in Triton, an output may rightly have more rows than
its request: one for each object that a detector finds, say. So an output is refused only if

- it has at least the rows of the requests that were given it, and no more than a batch may have;
- its rows are not all the same;
- those requests differ, and yet were all given the same values; and
- the model has not shown that this output has rows of its own.

A sender's response leaves before the others are known, so the third test is left out for it, and it
may have no more rows than its own batch.
"""

import math
from collections.abc import Mapping, Sequence

from shoal.config.model import ANY_SIZE, ModelSpec, Shape
from shoal.errors import Code, ShoalError
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.interface import Response, Result
from shoal.workers.backends.python.pb_utils.request import InferenceRequest


class BatchRows:
    def __init__(self, spec: ModelSpec) -> None:
        # The dims of the outputs that have not yet shown that they have rows of their own.
        self._watched = {
            tensor.name: tensor.dims if tensor.reshape is None else tensor.reshape
            for tensor in (spec.outputs if spec.max_batch_size > 1 else ())
        }

        self._max_rows = spec.max_batch_size
        # How many values make a row, for the outputs whose dims fix that.
        self._row_sizes = {
            name: math.prod(dims) for name, dims in self._watched.items() if ANY_SIZE not in dims
        }

    def check_returned(
        self, results: list[Result], requests: Sequence[InferenceRequest], rows: Sequence[int]
    ) -> None:
        """Replace with an error each response that holds other requests' rows."""
        suspects: dict[str, None] = {}
        index = 0
        for result in results if self._watched else ():  # This loop runs for every request.
            if type(result) is Response:
                for name, array in result.outputs.items():
                    if (dims := self._watched.get(name)) is None:
                        continue
                    if (
                        array.ndim != len(dims) + 1
                        or len(array) != rows[index]
                        or array.size > rows[index] * self._row_sizes.get(name, array.size)
                    ):
                        suspects[name] = None
            index += 1
        if not suspects:
            return
        refused: dict[int, ShoalError] = {}
        for name in suspects:
            arrays = {
                index: self._as_rows(name, result.outputs[name])
                for index, result in enumerate(results)
                if isinstance(result, Response) and name in result.outputs
            }
            for index in self._sharing(name, arrays, requests, rows):
                if name in requests[index]._output_names:
                    refused[index] = _refusal(name, len(arrays[index]), rows[index])
        for index, error in refused.items():
            results[index] = error

    def check_sent(
        self, response: Response, wanted: Sequence[str], rows: int, batch: Sequence[int]
    ) -> ShoalError | None:
        """The error to send in its place, if any. `batch` has the rows of each of its requests."""
        for name, given in response.outputs.items():
            if (dims := self._watched.get(name)) is None:
                continue
            array = self._as_rows(name, given)
            # Without the batch dimension, the first axis is commonly a count of tokens.
            if array.ndim != len(dims) + 1 or len(array) <= rows:
                continue
            least_rows = 0 if given.shape == array.shape else sum(batch)
            if self._has_own_rows(array, rows, alone=len(batch) == 1):
                self._watched.pop(name, None)
            elif least_rows <= len(array) <= sum(batch) and name in wanted and _rows_differ(array):
                return _refusal(name, len(array), rows)
        return None

    def _as_rows(self, name: str, array: Array) -> Array:
        """With its rows on the first axis, though the model may have flattened or wrapped them."""
        dims: Shape = self._watched.get(name, ())
        if (row_size := self._row_sizes.get(name)) and array.size % row_size == 0:
            return array.reshape(-1, *dims)
        while array.ndim > len(dims) + 1 and len(array) == 1:
            array = array[0]
        return array if array.ndim else array.reshape(1)

    def _has_own_rows(self, array: Array, rows: int, alone: bool) -> bool:
        """Whether a result with more rows than its request cannot be that of a batch."""
        if len(array) > self._max_rows:
            return True
        looks_padded = len(array) > rows + 1 and not _rows_differ(array[rows:])
        return alone and not looks_padded

    def _sharing(
        self,
        name: str,
        arrays: Mapping[int, Array],
        requests: Sequence[InferenceRequest],
        rows: Sequence[int],
    ) -> list[int]:
        """The requests whose output `name` is an undivided result."""
        dims, batch_rows = self._watched.get(name, ()), sum(rows)
        larger = {index: array for index, array in arrays.items() if len(array) > rows[index]}
        if any(self._has_own_rows(one, rows[i], len(rows) == 1) for i, one in larger.items()):
            self._watched.pop(name, None)
            return []
        groups: dict[tuple[object, ...], list[int]] = {}
        for index, array in larger.items():
            groups.setdefault(_content(array), []).append(index)
        sharing = []
        for group in groups.values():
            array = arrays[group[0]]
            # A model may join only some of a batch, such as the requests that it finds valid, and
            # may pad what it has joined. Without the batch dimension, only a close count tells.
            least_rows = sum(rows[index] for index in group) if len(group) > 1 else batch_rows
            may_be_padded = len(group) > 1 and array.ndim == len(dims) + 1
            most_rows = self._max_rows if may_be_padded else batch_rows
            if len(group) < len(arrays):  # Others got something else, and did not just fail.
                most_rows = least_rows if len(group) > 1 else 0
            is_whole = len(group) == len(arrays) and len(array) == batch_rows
            joined = requests if is_whole else [requests[index] for index in group]
            fits = least_rows <= len(array) <= most_rows
            if fits and _rows_differ(array) and len(set(map(_question, joined))) > 1:
                sharing += group
        if len(groups) > 1 and not sharing:
            self._watched.pop(name, None)
        return sharing


def _content(array: Array) -> tuple[object, ...]:
    values = tuple(map(str, array.flat)) if array.dtype.kind in "OT" else array.tobytes()
    return array.shape, values


def _rows_differ(array: Array) -> bool:
    first = _content(array[:1])
    return any(_content(array[row : row + 1]) != first for row in range(1, len(array)))


def _question(request: InferenceRequest) -> tuple[object, ...]:
    """All that a request's answer should depend on."""
    inputs = [(name, _content(one._on_host())) for name, one in sorted(request._inputs.items())]
    return request.correlation_id(), request.parameters(), *inputs


def _refusal(name: str, count: int, rows: int) -> ShoalError:
    return ShoalError(
        f"output {name!r} has {count} rows for a request of {rows}, as if for a whole "
        "batch, so it would show other requests' results; give each request only its own rows",
        Code.INTERNAL,
    )
