"""Triton's classification extension: an output's largest values, as `score:index:label`."""

import math
from typing import Final

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec, Shape
from shoal.errors import ShoalError
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.tensors import DTYPES, join_bytes

# The limit is on all rows together, because each class is formatted in Python.
MAX_CLASSES: Final = 1 << 20


def classify(
    tensor: TensorRef, data: bytes | memoryview, classes: int, spec: ModelSpec
) -> tuple[Shape, bytes]:
    """Return the shape and the binary form of the BYTES tensor that replaces the output."""
    if tensor.datatype == BYTES:
        raise ShoalError(f"output {tensor.name!r} is BYTES, but classification needs numbers")
    batch = tensor.shape[:1] if spec.max_batch_size else ()
    width = math.prod(tensor.shape[len(batch) :])
    classes = min(classes, width)
    if (count := math.prod(batch) * classes) > MAX_CLASSES:
        raise ShoalError(
            f"classification of output {tensor.name!r} would give {count} classes, "
            f"and the limit is {MAX_CLASSES}"
        )
    scores = np.frombuffer(data, DTYPES[tensor.datatype]).reshape(math.prod(batch), width)
    if is_integer := scores.dtype.kind in "biu":
        descending = ~scores  # Negating the lowest integer would overflow.
    else:
        with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
            scores = scores.astype(np.float64)
        descending = -scores
    best = np.argsort(descending, axis=1, kind="stable")[:, :classes]  # NaN sorts last.
    labels = next(output.labels for output in spec.outputs if output.name == tensor.name)
    pairs = zip(np.take_along_axis(scores, best, 1).flat, best.flat, strict=True)
    entries = []
    for score, index in pairs:
        entry = f"{int(score)}:{index}" if is_integer else f"{score:f}:{index}"
        label = labels[index] if index < len(labels) else ""
        entries.append(f"{entry}:{label}" if label else entry)
    return (*batch, classes), join_bytes(entries)
