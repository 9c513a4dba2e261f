"""Compares two releases' outputs for one request, for `shoal rollout --shadow`.

The scheduler maps no tensors, so it asks a frontend to do this.
"""

from typing import Final

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.reports.rollouts import OutputDifference
from shoal.ipc.shm.tensors import read_array

# Any difference is noticed, but its size is measured on at most this many evenly spaced elements,
# so that the event loop is not blocked for long.
MAX_MEASURED_ELEMENTS: Final = 1 << 18


def differences(
    old: list[TensorRef], new: list[TensorRef], read: TensorReader
) -> list[OutputDifference]:
    olds, news = ({tensor.name: tensor for tensor in tensors} for tensors in (old, new))
    found = (_difference(name, olds.get(name), news.get(name), read) for name in olds | news)
    return [one for one in found if one]


def _difference(
    name: str, old: TensorRef | None, new: TensorRef | None, read: TensorReader
) -> OutputDifference | None:
    if old is None or new is None or (old.datatype, old.shape) != (new.datatype, new.shape):
        return OutputDifference(name)
    contents = read(old), read(new)
    if np.array_equal(np.frombuffer(contents[0], np.uint8), np.frombuffer(contents[1], np.uint8)):
        return None
    if old.datatype == BYTES:
        return OutputDifference(name)
    arrays = [read_array(content, old.datatype, old.shape).reshape(-1) for content in contents]
    stride = -(-arrays[0].size // MAX_MEASURED_ELEMENTS)
    one, other = (array[::stride].astype(np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        same = (one == other) | (np.isnan(one) & np.isnan(other))
        gaps = np.where(same, 0, np.abs(one - other))
        mean = float(gaps.mean())
    if not np.isfinite(mean):  # Some element is NaN or infinite in only one of the two.
        return OutputDifference(name)
    return OutputDifference(name, float(gaps.max()), mean)
