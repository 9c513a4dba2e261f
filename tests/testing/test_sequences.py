"""Sequences under `shoal.testing`, and in a warm-up."""

from contextlib import ExitStack

import numpy as np
import pytest

from shoal.testing import Model, ShoalError
from tests.support.backends import write_model

CONFIG = """backend: "python" max_batch_size: 2
input { name: "x" data_type: TYPE_INT32 dims: [1] }
output { name: "y" data_type: TYPE_INT32 dims: [1] }
sequence_batching {
    control_input { name: "start" control { int32_false_true: [0, 1] } }
    control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
    state { input_name: "total" output_name: "sum" data_type: TYPE_INT32 dims: [1] %s }
    %s
}
"""
FROM_FILE = 'initial_state { name: "first" data_type: TYPE_INT32 dims: [1] data_file: "total" }'
ADDER = """import triton_python_backend_utils as pb
class TritonPythonModel:
    def initialize(self, args): self.batches = []
    def execute(self, requests):
        given = [{one.name(): one.as_numpy() for one in each.inputs()} for each in requests]
        self.batches.append([{name: one.item() for name, one in each.items()} for each in given])
        sums = [each["x"] + each["total"] for each in given]
        return [pb.InferenceResponse([pb.Tensor("y", one), pb.Tensor("sum", one)]) for one in sums]
"""
COUNTER = """import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        x, start, _, total = (one.as_numpy() for one in request.inputs())
        is_last = total.item() + 1 == x.item()
        outputs = [pb.Tensor("y", 10 * start + total), pb.Tensor("sum", total + 1)]
        request.get_response_sender().send(pb.InferenceResponse(outputs), int(is_last))
        if not is_last:
            request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""


@pytest.fixture
def load(tmp_path):
    def load(config=CONFIG % ("", ""), files=None):
        folder = write_model(tmp_path / "m", config, {"1/model.py": ADDER} | (files or {}))
        return models.enter_context(Model(folder))

    with ExitStack() as models:
        yield load


def add(model, x, sequence, **flags):
    return model.infer({"x": [[x]]}, sequence_id=sequence, **flags)["y"].item()


def test_each_sequence_has_its_own_state_from_its_start_to_its_end(load):
    model = load(CONFIG % (FROM_FILE, ""), {"initial_state/total": np.int32(100).tobytes()})
    assert add(model, 1, 7, sequence_start=True) == 101
    assert add(model, 2, 8, sequence_start=True) == 102
    assert add(model, 3, 7) == 104
    assert model.state(7)["total"].tolist() == [[104]]
    assert add(model, 4, 7, sequence_start=True) == 104
    assert add(model, 5, 8, sequence_end=True) == 107
    with pytest.raises(ShoalError, match="sequence 8 has not started"):
        add(model, 1, 8)


def test_a_sequence_keeps_its_slot_and_a_third_has_none(load):
    model = load()
    model.infer_batch([{"x": [[1]]}, {"x": [[2]]}], sequence_ids=[7, 8], sequence_start=True)
    with pytest.raises(ShoalError, match="all 2 slots"):
        add(model, 1, 9, sequence_start=True)
    add(model, 3, 8)
    add(model, 4, 7, sequence_end=True)
    add(model, 5, 9, sequence_start=True)
    ids = [[request["id"] for request in batch] for batch in model.instance.batches]
    assert ids == [[7, 8], [0, 8], [7], [9]]


@pytest.mark.parametrize(
    ("batch", "ids", "problem"),
    [
        ([[[1]]], [], "needs a sequence_id"),
        ([[[1]]], ["a"], "needs an integer as its sequence_id"),
        ([[[1], [2]]], [1], "batch size 1, and input 'x' has 2"),
        ([[[1]], [[2]]], [1, 1], "at most one request of each sequence"),
    ],
)
def test_what_the_server_would_not_run_is_refused(load, batch, ids, problem):
    with pytest.raises(ShoalError, match=problem):
        load().infer_batch([{"x": x} for x in batch], sequence_ids=ids, sequence_start=True)


def test_a_sequence_id_may_not_be_too_long(load):
    model = load(CONFIG.replace("TYPE_UINT64", "TYPE_STRING") % ("", ""))
    assert add(model, 1, "a" * 1024, sequence_start=True) == 1
    with pytest.raises(ShoalError, match="1024 characters at most"):
        add(model, 1, "a" * 1025, sequence_start=True)


def test_two_ids_that_a_narrow_control_cannot_tell_apart_are_refused(load):
    model = load(CONFIG.replace("TYPE_UINT64", "TYPE_UINT32") % ("", ""))
    add(model, 1, 7, sequence_start=True)
    with pytest.raises(ShoalError, match="only the low 32 bits"):
        add(model, 1, 2**32 + 7, sequence_start=True)


def test_the_oldest_strategy_runs_more_sequences_than_one_batch_holds(load):
    model = load(CONFIG % ("", "oldest { max_candidate_sequences: 3 }"))
    model.infer_batch([{"x": [[1]]}] * 3, sequence_ids=[7, 8, 9], sequence_start=True)
    assert [[request["id"] for request in batch] for batch in model.instance.batches] == [
        [7, 8],
        [9],
    ]


GROWING_STATE = """backend: "python" max_batch_size: 4
input { name: "x" data_type: TYPE_INT32 dims: [%s] }
output { name: "y" data_type: TYPE_INT32 dims: [1] }
sequence_batching { %s
    state { input_name: "past" output_name: "next" data_type: TYPE_INT32 dims: [-1] } }
"""
APPENDER = """import numpy as np, triton_python_backend_utils as pb
class TritonPythonModel:
    def initialize(self, args): self.batches = []
    def execute(self, requests):
        self.batches.append([one.correlation_id() for one in requests if one.correlation_id()])
        return [self.one(*(tensor.as_numpy() for tensor in one.inputs())) for one in requests]
    def one(self, x, past):
        outputs = [pb.Tensor("y", x[:, :1]), pb.Tensor("next", np.hstack([past, x]))]
        return pb.InferenceResponse(outputs)
"""


@pytest.mark.parametrize("strategy", ["direct {}", "oldest {}"])
def test_sequences_whose_inputs_differ_in_shape_run_apart(load, strategy):
    model = load(GROWING_STATE % (-1, strategy), {"1/model.py": APPENDER})
    batch = [{"x": [[1]]}, {"x": [[1, 2]]}, {"x": [[3]]}]
    model.infer_batch(batch, sequence_ids=[7, 8, 9], sequence_start=True)
    assert model.instance.batches == [[7, 9], [8]]


@pytest.mark.parametrize("strategy", ["direct {}", "oldest {}"])
def test_sequences_whose_states_differ_in_shape_run_apart(load, strategy):
    model = load(GROWING_STATE % (1, strategy), {"1/model.py": APPENDER})
    model.infer_batch([{"x": [[1]]}] * 3, sequence_ids=[7, 8, 9], sequence_start=True)
    add(model, 1, 8)
    model.infer_batch([{"x": [[1]]}] * 3, sequence_ids=[7, 8, 9])
    assert model.instance.batches == [[7, 8, 9], [8], [7, 9], [8]]


def test_a_rescheduled_request_has_its_new_state_and_starts_only_once(load):
    config = CONFIG % ("", "iterative_sequence: true")
    model = load(config + "model_transaction_policy { decoupled: true }", {"1/model.py": COUNTER})
    for _ in range(3):
        assert [one["y"].item() for one in model.stream({"x": [[3]]})] == [10, 1, 2]


def test_a_warm_up_supplies_the_controls_and_states_that_its_sample_lacks(load):
    zero = "value { data_type: TYPE_INT32 dims: [1] zero_data: true }"
    warm_ups = f"""
        model_warmup {{ name: "a" batch_size: 2 inputs {{ key: "x" {zero} }} }}
        model_warmup {{ name: "b" batch_size: 1 inputs {{ key: "x" {zero} }}
            inputs {{ key: "start" {zero} }} inputs {{ key: "total" {zero} }} }}"""
    files = {"initial_state/total": np.int32(100).tobytes()}
    assert load(CONFIG % (FROM_FILE, "") + warm_ups, files).instance.batches == [
        [{"x": 0, "start": 1, "id": id, "total": 100} for id in (1, 2)],
        [{"x": 0, "start": 0, "id": 1, "total": 0}],
    ]
