"""Length buckets: what the backend gets, and what each client gets back."""

import numpy as np
import pytest

from shoal.config.scheduling import Padding
from shoal.ipc.shm.tensors import DTYPES
from shoal.testing import Model
from shoal.workers.backends import Request
from shoal.workers.execution.padding import pad
from tests.support.backends import onnx_model, write_model
from tests.support.configs import parameter

CONFIG = """max_batch_size: 8 dynamic_batching {}
input { name: "x" data_type: TYPE_INT32 dims: [-1] }
output { name: "y" data_type: TYPE_INT32 dims: [-1] }
output { name: "whole" data_type: TYPE_INT32 dims: [-1] }
parameters { key: "shoal.pad_inputs" value { string_value: "x=-1" } }
parameters { key: "shoal.trim_outputs" value { string_value: "y" } }
"""
BY_SENDER = """
    def execute(self, requests):
        for request in requests:
            x = given(request)["x"]
            request.get_response_sender().send(answer(y=x * 2, whole=x))
"""
BATCH = [{"x": np.int32([[1], [2]])}, {"x": np.int32([[3, 4, 5]])}, {"x": np.int32([[]])}]
ANSWERS = [
    {"y": [[2], [4]], "whole": [[1, -1, -1], [2, -1, -1]]},
    {"y": [[6, 8, 10]], "whole": [[3, 4, 5]]},
    {"y": [[]], "whole": [[-1, -1, -1]]},
]


def test_inputs_are_padded_and_the_named_outputs_trimmed(python_model, start_worker):
    worker = start_worker(python_model(CONFIG, "def one(self, x): return answer(y=x * 2, whole=x)"))
    (done,) = worker.run(*map(worker.infer, BATCH))
    assert [worker.read(reply.outputs) for reply in done.replies] == ANSWERS


def test_what_a_sender_sends_is_trimmed_too(python_model, start_worker):
    worker = start_worker(python_model(CONFIG, BY_SENDER))
    *streamed_messages, _ = worker.run(*map(worker.infer, BATCH))
    assert [
        worker.read(streamed_message.reply.outputs) for streamed_message in streamed_messages
    ] == ANSWERS


def test_an_onnx_model_runs_them_as_one_tensor(tmp_path):
    graph = """g (int32[N, L] x) => (int32[N, L] y, int32[N, L] whole)
        { y = Add(x, x) whole = Identity(x) }"""
    config = CONFIG + parameter("shoal.length_buckets", "3")  # An empty input then shares a bucket.
    with Model(write_model(tmp_path / "m", config, {"1/model.onnx": onnx_model(graph)})) as model:
        results = model.infer_batch(BATCH)
    assert [{name: array.tolist() for name, array in one.items()} for one in results] == ANSWERS


def test_an_output_that_is_too_short_fails_the_request_that_wants_it(python_model, start_worker):
    body = "def one(self, x): return answer(y=x[:, :2], whole=x)"
    worker = start_worker(python_model(CONFIG, body))
    short, long = BATCH[:2]
    (done,) = worker.run(
        worker.infer(short), worker.infer(long), worker.infer(long, outputs=["whole"])
    )
    assert [reply.failure and reply.failure.message for reply in done.replies] == [
        None,
        "output 'y' has shape [1, 2], so axis 1 cannot be trimmed to 3, the length of input 'x'",
        None,
    ]


def test_each_input_has_its_own_longest_which_is_not_copied():
    one, two = np.ones((1, 2, 1)), np.ones((1, 2, 2))
    requests = [Request({"a": one, "b": two, "c": one}, []), Request({"a": two, "b": one}, [])]
    first, second = pad(Padding(2, {"a": 0, "b": 7, "c": 0, "absent": 0}), requests)
    assert first.inputs["a"].tolist() == [[[1, 0], [1, 0]]]
    assert second.inputs["b"].tolist() == [[[1, 7], [1, 7]]]
    assert first.inputs["b"] is second.inputs["a"] is two
    assert first.inputs["c"] is one


@pytest.mark.parametrize(
    ("datatype", "value", "expected"),
    [
        ("BYTES", "[PAD]", b"[PAD]"),
        ("BOOL", True, True),
        ("UINT64", 2**64 - 1, 2**64 - 1),
        ("BF16", -np.inf, -np.inf),
    ],
)
def test_every_kind_of_value_pads(datatype, value, expected):
    requests = [Request({"x": np.zeros((1, size), DTYPES[datatype])}, []) for size in (0, 1)]
    assert pad(Padding(1, {"x": value}), requests)[0].inputs["x"].tolist() == [[expected]]
