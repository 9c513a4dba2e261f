"""An output's largest values, as `score:index:label`."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.config.model import ModelSpec, TensorSpec
from shoal.errors import ShoalError
from shoal.frontend.inference.codec.classification import MAX_CLASSES, classify
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.tensors import DTYPES, split_bytes


def top(datatype, scores, classes, labels=(), max_batch_size=0):
    array = np.array(scores, DTYPES[datatype])
    output = TensorSpec("y", datatype, (-1,), labels=labels)
    spec = ModelSpec("m", "python", max_batch_size, (), (output,))
    tensor = TensorRef("y", datatype, array.shape, 0, 0, array.nbytes)
    shape, data = classify(tensor, array.tobytes(), classes, spec)
    return shape, [entry.decode() for entry in split_bytes(data, math.prod(shape))]


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(["INT8", "INT64", "UINT8", "UINT64"]), st.integers(1, 9), st.data())
def test_the_largest_come_first_and_ties_keep_their_order(datatype, classes, data):
    limits = np.iinfo(DTYPES[datatype])
    scores = data.draw(st.lists(st.sampled_from([limits.min, 0, 1, limits.max]), max_size=7))
    best = sorted(enumerate(scores), key=lambda pair: -pair[1])[:classes]
    assert top(datatype, scores, classes) == ((len(best),), [f"{s}:{i}" for i, s in best])


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_floats_have_six_decimals_and_a_label_where_there_is_one(datatype):
    _, entries = top(datatype, [math.nan, 0.5, -2, math.inf], 4, labels=("ant", "bee", ""))
    assert entries == ["inf:3", "0.500000:1:bee", "-2.000000:2", "nan:0:ant"]


def test_each_row_of_a_batch_is_ranked_alone():
    assert top("INT32", [[1, 2], [4, 3]], 1, max_batch_size=2) == ((2, 1), ["2:1", "4:0"])


def test_too_many_classes_are_refused():
    with pytest.raises(ShoalError, match="'y' would give 1048577 classes, and the limit is 10485"):
        top("INT8", np.zeros(MAX_CLASSES + 1), 2**63)
