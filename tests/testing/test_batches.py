"""A model under test gets the batches that the server would give it."""

from contextlib import ExitStack

import pytest

from shoal.testing import Model, ShoalError
from tests.support.backends import write_model
from tests.support.configs import parameter

CONFIG = """backend: "python" max_batch_size: 3
input { name: "x" data_type: TYPE_INT32 dims: [1] }
output { name: "y" data_type: TYPE_INT32 dims: [-1] }
"""
ANY_LENGTH = CONFIG.replace("dims: [1]", "dims: [-1]").replace("size: 3", "size: 8")
BATCHING = "dynamic_batching {}"
SPLIT = parameter("shoal.split_oversized", "true")
CODE = """import triton_python_backend_utils as pb
class TritonPythonModel:
    def initialize(self, args): self.batches = []
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(one, "x").as_numpy() for one in requests]
        self.batches.append([len(x) for x in xs])
        return [self.one(x) for x in xs]
    def one(self, x):
        if -1 in x:
            return pb.InferenceResponse(error=pb.TritonError("no"))
        return pb.InferenceResponse([pb.Tensor("y", x.repeat(2, 1) if -2 in x else x)])
"""


def rows(*values):
    return {"x": [[value] for value in values]}


def of_length(length, count=1):
    return {"x": [[1] * length] * count}


@pytest.fixture
def load(tmp_path):
    def load(config):
        folder = write_model(tmp_path / "m", config, {"1/model.py": CODE})
        return models.enter_context(Model(folder))

    with ExitStack() as models:
        yield load


@pytest.fixture
def model(load):
    return load(CONFIG + BATCHING + SPLIT)


def batches_for(model, requests):
    """Check that each request gets its own values back, and return the rows in each batch."""
    results = model.infer_batch(requests)
    assert [one["y"].tolist() for one in results] == [one["x"] for one in requests]
    return model.instance.batches


def test_without_the_option_too_many_rows_are_refused(load):
    model = load(CONFIG)
    with pytest.raises(ShoalError, match=r"batch sizes from 1 to 3$"):
        model.infer(rows(1, 2, 3, 4))
    assert model.instance.batches == []


def test_without_dynamic_batching_each_request_runs_alone(load):
    assert batches_for(load(CONFIG), [rows(1), rows(2, 3)]) == [[1], [2]]


def test_without_a_batch_dimension_each_request_runs_alone(load):
    model = load(CONFIG.replace("max_batch_size: 3", "") + BATCHING)
    assert batches_for(model, [{"x": [1]}, {"x": [2]}]) == [[1], [1]]


def test_requests_of_different_shapes_run_apart(load):
    requests = [of_length(2, 1), of_length(5, 2), of_length(2, 3)]
    assert batches_for(load(ANY_LENGTH + BATCHING), requests) == [[1, 3], [2]]


def test_ragged_inputs_of_different_shapes_share_a_batch(load):
    config = ANY_LENGTH.replace("[-1]", "[-1] allow_ragged_batch: true", 1) + BATCHING
    assert batches_for(load(config), [of_length(2, 1), of_length(5, 2)]) == [[1, 2]]


def test_requests_with_different_optional_inputs_run_apart(load):
    optional = 'input { name: "extra" data_type: TYPE_INT32 dims: [1] optional: true }'
    requests = [rows(1), rows(2) | {"extra": [[0]]}, rows(3, 4)]
    assert batches_for(load(CONFIG + optional + BATCHING), requests) == [[1, 2], [1]]


@pytest.mark.parametrize("delay", ["", "max_queue_delay_microseconds: 3600000000"])
def test_a_preferred_size_is_taken_and_the_rest_do_not_wait(load, delay):
    model = load(ANY_LENGTH + f"dynamic_batching {{ preferred_batch_size: [2] {delay} }}")
    assert batches_for(model, [rows(n) for n in range(5)]) == [[1, 1], [1, 1], [1]]


def test_only_requests_in_one_length_bucket_share_a_batch(load):
    padding = parameter("shoal.pad_inputs", "x=0") + parameter("shoal.trim_outputs", "y")
    requests = [of_length(2, 1), of_length(100, 2), of_length(7, 3)]
    assert batches_for(load(ANY_LENGTH + BATCHING + padding), requests) == [[1, 3], [2]]


def test_a_piece_is_not_padded_if_an_output_would_show_it(load):
    config = CONFIG.replace("dims: [1]", "dims: [-1]") + BATCHING + SPLIT
    model = load(config + parameter("shoal.pad_inputs", "x=0"))
    assert batches_for(model, [of_length(2, 4), of_length(7, 2)]) == [[3], [1], [2]]


def test_requests_fill_batches_in_order_and_an_oversized_one_is_split(model):
    batch = [rows(*range(count)) for count in (1, 2, 2, 7, 1)]
    # The last piece waits in the queue like any request, so it shares a batch with the next.
    assert batches_for(model, batch) == [[1, 2], [2], [3], [3], [1, 1]]


@pytest.mark.parametrize(
    ("value", "error", "batches"), [(-1, "in rows 3 to 5: no", 2), (-2, "cannot rejoin", 3)]
)
def test_a_piece_can_fail_its_request(model, value, error, batches):
    with pytest.raises(ShoalError, match=error):
        model.infer(rows(0, 0, 0, value, 0, 0, 0))
    assert len(model.instance.batches) == batches


def test_a_failed_piece_cancels_only_its_own_request(model):
    failed, other = model.infer_batch([rows(-1, 0, 0, 0), rows(5, 6)])
    assert (failed.message, other["y"].tolist()) == ("in rows 0 to 2: no", [[5], [6]])
    assert model.instance.batches == [[3], [2]]
