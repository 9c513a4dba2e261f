"""Whatever a Python model does with a large input, the input behaves as a copy would."""

import json
from pathlib import Path

import pytest

from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES
from tests.support.clients.raw_http import exchange, post_binary
from tests.support.server import Server
from tests.support.servers.action_models import EXPLICIT, Repository, load

SIZE = MIN_BYTES + 100
SOURCE = (Path(__file__).parent / "models/large_inputs.py").read_text()
INPUT = 'input { name: "x" data_type: TYPE_UINT8 dims: -1 }\n'
SEEN = 'output { name: "seen" data_type: TYPE_UINT8 dims: -1 }\n'
SAME = SEEN.replace("seen", "same")
FAN_OUT = """platform: "ensemble" ensemble_scheduling {
  step { model_name: "write" model_version: -1
         input_map { key: "x" value: "x" } output_map { key: "same" value: "same" } }
  step { model_name: "read" model_version: -1
         input_map { key: "x" value: "x" } output_map { key: "seen" value: "seen" } }
}"""
KEEPERS = ["keep", "keep_base", "keep_traceback", "keep_buffers", "keep_capsule", "call"]
TORCH_KEEPERS = ["torch_keep", "torch_keep_capsule"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("large_inputs"))
    for model in ["read", "write", "torch_write", "stream", *KEEPERS, *TORCH_KEEPERS]:
        policy = f"model_transaction_policy {{ decoupled: {model == 'stream'} }}"
        repository.write(f"{model}/config.pbtxt", f'backend: "python" {INPUT}{SEEN}{SAME}{policy}')
        repository.write(f"{model}/1/model.py", SOURCE)
    repository.write("fan_out/config.pbtxt", INPUT + SEEN + SAME + FAN_OUT)
    (repository.root / "fan_out/1").mkdir()
    with Server(repository, EXPLICIT, "--load-model=read") as server:
        yield server


def outputs(server, model, value):
    request = post_binary(f"/v2/models/{model}/infer", "x", bytes([value]) * SIZE)
    return exchange(server, request).outputs


@pytest.mark.parametrize(
    "model",
    [pytest.param(model, marks=pytest.mark.slow) for model in KEEPERS]
    + [pytest.param(model, marks=pytest.mark.torch) for model in TORCH_KEEPERS],
)
def test_what_a_model_keeps_holds_its_own_request_and_no_other(server, model):
    assert load(server, model).status == 200
    for value in range(1, 6):
        answer = outputs(server, model, value)
        assert answer["seen"] == [*range(2, value), value]
        assert answer["same"] == [value] * SIZE


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("fan_out", marks=pytest.mark.slow),
        pytest.param("torch_write", marks=pytest.mark.torch),
    ],
)
def test_a_write_shows_in_neither_another_step_nor_a_later_request(server, model):
    assert load(server, model).status == 200
    for value in range(1, 6):
        answer = outputs(server, model, value)
        expected = [value if value == 1 or index % 1000 else 0 for index in range(SIZE)]
        assert (answer["seen"], answer["same"]) == ([value], expected)


@pytest.mark.slow
def test_a_decoupled_model_reads_and_keeps_its_inputs_after_their_batches(server):
    assert load(server, "stream").status == 200
    for value in range(1, 6):
        reply = server.post("/v2/models/stream/generate_stream", {"x": [value] * SIZE})
        event = json.loads(reply.body.removeprefix(b"data:"))
        assert event["same"] == [value] * SIZE
        assert event["seen"] == ([*range(2, value), value] if value > 2 else value)
