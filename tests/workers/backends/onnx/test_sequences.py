"""ONNX models with controls and implicit state."""

import numpy as np
import pytest

from shoal.testing import Model, ShoalError
from tests.support.backends import onnx_model, write_model

START = 'control_input { name: "start" control { int32_false_true: [0, 1] } }'
STATE = 'state { input_name: "past" output_name: "next" data_type: TYPE_INT32 dims: [-1] }'
HISTORY = """g (int32[N, 1] x, int32[N, 1] start, int32[N, K] past)
    => (int32[N, L] y, int32[N, L] next)
    { marked = Add(x, start) next = Concat<axis=1>(past, marked) y = Identity(next) }"""


@pytest.fixture
def load(tmp_path):
    def load(graph, section, more=""):
        config = f"sequence_batching {{ {section} }} {more}"
        return Model(write_model(tmp_path / "m", config, {"1/model.onnx": onnx_model(graph)}))

    return load


def test_auto_completion_lists_only_what_clients_send_and_get(load):
    with load(HISTORY, START + STATE) as model:
        assert [tensor["name"] for tensor in model.config["input"]] == ["x"]
        assert [tensor["name"] for tensor in model.config["output"]] == ["y"]
        assert model.config["max_batch_size"] == 4


@pytest.mark.parametrize("strategy", ["direct {}", "oldest {}"])
def test_sequences_whose_states_differ_in_shape_each_keep_their_own(load, strategy):
    with load(HISTORY, strategy + START + STATE) as model:
        model.infer_batch([{"x": [[10]]}] * 4, sequence_ids=[1, 2, 3, 4], sequence_start=True)
        model.infer({"x": [[20]]}, sequence_id=3)
        results = model.infer_batch([{"x": [[n]]} for n in (4, 3, 2)], sequence_ids=[4, 3, 2])
    assert [one["y"].tolist() for one in results] == [
        [[0, 11, 4]],
        [[0, 11, 20, 3]],
        [[0, 11, 2]],
    ]


def test_scalars_and_strings_work_without_a_batch_dimension(load):
    graph = """g (string[1] id, string[1] last, int32 x, int32 total)
        => (string[1] y, string[1] this, int32 sum)
        { y = Identity(last) this = Identity(id) sum = Add(x, total) }"""
    section = """
        control_input { name: "id"
            control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }
        state { input_name: "last" output_name: "this" data_type: TYPE_STRING dims: [1] }
        state { input_name: "total" output_name: "sum" data_type: TYPE_INT32 dims: [1] }"""
    with load(graph, section) as model:
        assert model.infer({"x": [2]}, sequence_id="é", sequence_start=True)["y"].tolist() == [b""]
        assert model.infer({"x": [3]}, sequence_id="é")["y"].tolist() == ["é".encode()]
        assert model.state("é")["total"].tolist() == [5]


def test_a_refusal_may_leave_only_a_request_that_is_not_ready(load):
    graph = "g (string[N, 1] x) => (string[N, 1] y) { y = Identity(x) }"
    with load(graph, "") as model:
        model.infer({"x": [["a"]]}, sequence_id=1, sequence_start=True)
        with pytest.raises(ShoalError, match="not UTF-8"):
            model.infer({"x": [[b"\xff"]]}, sequence_id=2, sequence_start=True)


def test_a_control_that_is_listed_as_an_input_is_still_the_servers(load):
    with load(HISTORY, START + STATE, 'input { name: "x" } input { name: "start" }') as model:
        inputs = {"x": [[1]], "start": np.int32([[50]])}
        assert model.infer(inputs, sequence_id=1, sequence_start=True)["y"].tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"start"', '"strat"', "control input 'strat' is not in the model"),
        ("int32_false", "fp32_false", "'start' is TYPE_FP32 in the configuration, but TYPE_INT32"),
        ('"past"', '"old"', "state input 'old' is not in the model"),
        ('"next"', '"new"', "state output 'new' is not in the model"),
        ("TYPE_INT32", "TYPE_INT64", "state input 'past' is TYPE_INT64 in the configuration"),
        ("[-1]", "[2, 2]", r"'past' has the shape \[-1, 2, 2\], but the model has \[-1, -1\]"),
    ],
)
def test_controls_and_states_are_checked_against_the_model(load, old, new, problem):
    with pytest.raises(ShoalError, match=problem):
        load(HISTORY, (START + STATE).replace(old, new), "max_batch_size: 4")
