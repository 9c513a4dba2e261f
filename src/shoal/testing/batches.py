"""Keeps to `max_batch_size` as the scheduler does: by forming batches, and splitting requests."""

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np

from shoal.errors import Code, ShoalError
from shoal.testing.tensors import Outputs
from shoal.workers.backends import Request


def batches_of(requests: Sequence[Request], max_rows: int) -> Iterator[list[Request]]:
    """In order, as few as will hold them. An oversized request is alone in its own."""
    batch: list[Request] = []
    rows = 0
    for request in requests:
        if batch and 0 < max_rows < rows + request.rows:
            yield batch
            batch, rows = [], 0
        batch.append(request)
        rows += request.rows
    if batch:
        yield batch


def pieces_of(request: Request, max_rows: int) -> Iterator[tuple[int, Request]]:
    """Each with the number of its first row."""
    for start in range(0, request.rows, max_rows):
        piece = copy(request)
        piece.rows = min(max_rows, request.rows - start)
        piece.inputs = {name: one[start : start + max_rows] for name, one in request.inputs.items()}
        yield start, piece


def rejoined(parts: Sequence[Outputs], rows: Sequence[int]) -> Outputs | ShoalError:
    """`rows` has the size of each piece."""
    whole = Outputs({})
    for name in dict.fromkeys(name for part in parts for name in part):
        subject = f"cannot rejoin the request that was split: output {name!r}"
        arrays = [part[name] for part in parts if name in part]
        if len(arrays) < len(parts):
            return ShoalError(f"{subject} was given for some rows only", Code.INTERNAL)
        for array, count in zip(arrays, rows, strict=True):
            dtype, shape = arrays[0].dtype, (count, *arrays[0].shape[1:])
            if (array.dtype, array.shape) != (dtype, shape):
                problem = f"is {array.dtype} {list(array.shape)}, not {dtype} {list(shape)}"
                return ShoalError(f"{subject} {problem}", Code.INTERNAL)
        whole[name] = np.concatenate(arrays)
    for part in parts:
        whole.parameters |= part.parameters
    return whole
