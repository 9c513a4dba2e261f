"""Catches a model that joins a batch's inputs, and gives the undivided result to each request.

Every client would get the others' rows. But as in Triton, an output may rightly have more rows than
its request: one for each object that a detector finds, say. So an output is refused only if

- it has as many rows as the requests that were given it have together, and no more than the batch;
- its rows are not all the same;
- those requests differ, and yet were all given the same values; and
- the model has never given this output a number of rows that only the model could have chosen.

A sender's response leaves before the others are known, so the third test is left out for it.
"""

from collections.abc import Mapping, Sequence

from shoal.config.errors import Code, ShoalError
from shoal.config.model import ModelSpec
from shoal.ipc.tensors import Array
from shoal.workers.backends.interface import Response, Result
from shoal.workers.pb_utils.request import InferenceRequest


class BatchRows:
    def __init__(self, spec: ModelSpec) -> None:
        # The dims of the outputs that have not yet shown that they have rows of their own.
        self._watched = {
            tensor.name: tensor.dims if tensor.reshape is None else tensor.reshape
            for tensor in (spec.outputs if spec.max_batch_size > 1 else ())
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
                    if array.ndim and len(array) > rows[index] and name in self._watched:
                        suspects[name] = None
            index += 1  # noqa: SIM113 (quicker than `enumerate` for one request)
        if not suspects:
            return
        refused: dict[int, ShoalError] = {}
        for name in suspects:
            arrays = {
                index: result.outputs[name]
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
        for name, array in response.outputs.items():
            dims = self._watched.get(name)
            # Without the batch dimension, the first axis is commonly a count of tokens.
            if dims is None or array.ndim != len(dims) + 1 or len(array) <= rows:
                continue
            if len(array) != sum(batch):
                self._watched.pop(name, None)
            elif name in wanted and _rows_differ(array):
                return _refusal(name, len(array), rows)
        return None

    def _sharing(
        self,
        name: str,
        arrays: Mapping[int, Array],
        requests: Sequence[InferenceRequest],
        rows: Sequence[int],
    ) -> list[int]:
        """The requests whose output `name` is an undivided result."""
        dims, batch_rows = self._watched.get(name), sum(rows)
        groups: dict[tuple[object, ...], list[int]] = {}
        for index, array in arrays.items():
            if array.ndim and len(array) > rows[index]:
                groups.setdefault(_content(array), []).append(index)
        sharing = []
        for group in groups.values():
            array = arrays[group[0]]
            count = len(array)
            # A model may join only some of a batch, such as the requests that it finds valid.
            least_rows = sum(rows[index] for index in group) if len(group) > 1 else batch_rows
            # A shape that is exactly the `dims` lacks the batch dimension, and so has no rows.
            if array.shape == dims or not least_rows <= count <= batch_rows:
                self._watched.pop(name, None)
                return []
            if len(group) == len(arrays):  # Any others failed, or did not ask for it.
                joined = requests if count == batch_rows else [requests[index] for index in group]
            elif len(group) > 1 and count == least_rows:
                joined = [requests[index] for index in group]
            else:
                continue
            if _rows_differ(array) and len(set(map(_question, joined))) > 1:
                sharing += group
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
        f"output {name!r} has {count} rows for a request of {rows}, as many as were batched "
        "together, so it would show other requests' results; give each request only its own rows",
        Code.INTERNAL,
    )
