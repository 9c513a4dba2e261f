"""How a shadow's outputs are compared with the old release's."""

import numpy as np
import pytest

from shoal.frontend.scheduler_client.comparison import MAX_MEASURED_ELEMENTS, differences
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.reports.rollouts import OutputDifference

UNMEASURED = [OutputDifference("y")]


def compare(old, new, datatype="FP32", name="y"):
    arrays = [np.asarray(one, np.float32 if datatype == "FP32" else np.uint8) for one in (old, new)]
    tensors = [
        [TensorRef(label, datatype, array.shape, block, 0, array.nbytes)]
        for block, (label, array) in enumerate(zip(("y", name), arrays, strict=True))
    ]
    return differences(*tensors, lambda tensor: arrays[tensor.block].tobytes())


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([1, np.nan], [1, np.nan], []),
        ([], [], []),
        ([1, 2], [1, 5], [OutputDifference("y", 3, 1.5)]),
        ([np.inf, np.nan, 1, 1], [np.inf, np.nan, 1, 2], [OutputDifference("y", 1, 0.25)]),
        ([1, 2], [1, np.nan], UNMEASURED),
        ([1, 2], [1, 2, 3], UNMEASURED),
    ],
)
def test_numbers_are_measured_where_they_can_be(old, new, expected):
    assert compare(old, new) == expected


def test_unsigned_numbers_do_not_wrap_and_text_is_only_compared():
    assert compare([1], [3], "UINT8") == [OutputDifference("y", 2, 2)]
    assert compare([1], [3], "BYTES") == UNMEASURED


def test_an_output_that_only_one_release_gives_differs():
    assert [one.name for one in compare([1], [1], name="z")] == ["y", "z"]


def test_one_different_element_of_a_large_output_is_noticed():
    old = np.zeros(4 * MAX_MEASURED_ELEMENTS)
    assert len(compare(old, np.concatenate([old[:-1], [1]]))) == 1
