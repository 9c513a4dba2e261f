"""Sequences on a real server, through tritonclient."""

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support.backends import onnx_model, write_model
from tests.support.server import wait_for
from tests.support.servers.action_models import borrowed, load_all

ADDER = """
import os
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.add(slot, request) for slot, request in enumerate(requests)]

    def add(self, slot, request):
        x, total = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy()
            for name in ("INPUT", "total")
        )
        if x.item() < 0:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("negative"))
        where = np.int32([[slot, os.getpid()]])
        outputs = {"y": total + x, "sum": total + x, "where": where}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*one) for one in outputs.items()])
"""
GRAPH = """g (int32[N, 1] x, int32[N, 1] start, int32[N, 1] end, int32[N, 1] total)
    => (int32[N, 1] y, int32[N, 1] sum)
    { more = Add(total, x) sum = Add(more, start) y = Add(sum, end) }"""
CONTROLS = """
    control_input { name: "start" control { int32_false_true: [0, 1000] } }
    control_input { name: "end"
        control { kind: CONTROL_SEQUENCE_END int32_false_true: [0, 20000] } }"""
WHERE = 'output { name: "where" data_type: TYPE_INT32 dims: [2] }'
INITIAL = {"initial_state/hundred": np.int32(100).tobytes()}


def tensors(name="x"):
    return f"""max_batch_size: 4
        input {{ name: "{name}" data_type: TYPE_INT32 dims: [1] }}
        output {{ name: "y" data_type: TYPE_INT32 dims: [1] }}"""


def sequences(more=""):
    return f"""sequence_batching {{ max_sequence_idle_microseconds: 60000000 {more}
        state {{ input_name: "total" output_name: "sum" data_type: TYPE_INT32 dims: [1]
            initial_state {{ name: "i" data_type: TYPE_INT32 dims: [1] data_file: "hundred" }} }}
    }}"""


def write_adder(folder, version=1, name="x"):
    files = {f"{version}/model.py": ADDER.replace("INPUT", name), **INITIAL}
    write_model(folder, tensors(name) + WHERE + sequences(), files)


@pytest.fixture(scope="module")
def repository(shared_server):
    root = shared_server.repository.root
    for name in ("adder", "reloaded", "killed"):
        write_adder(root / name)
    config = tensors() + sequences("oldest {}" + CONTROLS)
    write_model(root / "onnx", config, {"1/model.onnx": onnx_model(GRAPH), **INITIAL})
    steps = """platform: "ensemble" ensemble_scheduling {
        step { model_name: "adder" model_version: -1
            input_map { key: "x" value: "x" } output_map { key: "y" value: "t" } }
        step { model_name: "onnx" model_version: -1
            input_map { key: "x" value: "t" } output_map { key: "y" value: "y" } } }"""
    write_model(root / "both", tensors() + steps, {})
    return root


@pytest.fixture(scope="module")
def client(shared_server, repository):
    with (
        borrowed(shared_server) as server,
        triton.InferenceServerClient(server.url) as client,
    ):
        load_all(server)
        yield client


def send(client, model, word, value, version="", name="x"):
    """Send one step of a sequence.

    The word `<a` starts sequence "a", `a` continues it and `a>` ends it.
    """
    tensor = triton.InferInput(name, [1, 1], "INT32").set_data_from_numpy(np.int32([[value]]))
    sequence = word.strip("<>")
    return client.infer(
        model,
        [tensor],
        model_version=version,
        sequence_id=int(sequence) if sequence.isdigit() else sequence,
        sequence_start=word.startswith("<"),
        sequence_end=word.endswith(">"),
    )


def totals(client, model, words, **more):
    """Add 1 in each of these steps, and return the running total after each."""
    return [send(client, model, one, 1, **more).as_numpy("y").item() for one in words.split()]


def place(client, model, word):
    """Return the batch slot and the worker's pid that this step ran in."""
    return send(client, model, word, 0).as_numpy("where")[0].tolist()


def test_a_python_model_keeps_state_from_its_initial_value(client):
    assert totals(client, "adder", "<1 <b 1 b b> <1") == [101, 101, 102, 102, 103, 101]
    with pytest.raises(InferenceServerException, match="negative"):
        send(client, "adder", "1", -1)
    assert totals(client, "adder", "1>") == [102]


def test_an_onnx_model_gets_controls_and_state(client):
    assert totals(client, "onnx", "<1 <2 1 1> 2>") == [1101, 1101, 1102, 21103, 21102]


def test_under_the_direct_strategy_gaps_keep_a_request_at_its_slot(client):
    words = ["<a", "<b", "<c", "a>", "c", "<d>", "b>", "c>"]
    assert [place(client, "adder", word)[0] for word in words] == [0, 1, 2, 0, 2, 0, 1, 2]


def test_a_sequence_runs_through_an_ensemble(client):
    assert totals(client, "both", "<1 1 1>") == [1201, 1303, 21406]


def test_live_sequences_outlast_their_version_and_its_tensors(client, repository):
    _, pid = place(client, "reloaded", "<a")
    old = psutil.Process(pid)
    assert totals(client, "reloaded", "<b", version="1") == [101]
    write_adder(repository / "reloaded", version=2)
    client.load_model("reloaded")
    versions = [send(client, "reloaded", word, 1).get_response() for word in ("a", "<c")]
    assert [one["model_version"] for one in versions] == ["1", "2"]

    write_adder(repository / "reloaded", version=3, name="z")
    client.load_model("reloaded")
    assert totals(client, "reloaded", "<d d>", name="z") == [101, 102]
    assert totals(client, "reloaded", "c> a>") == [102, 102]
    with pytest.raises(InferenceServerException, match="no version '1'"):
        totals(client, "reloaded", "<e", version="1")
    assert totals(client, "reloaded", "b>", version="1") == [102]
    wait_for(lambda: not old.is_running(), "the old worker to exit")


def test_a_sequence_whose_worker_was_killed_is_told_so(client):
    psutil.Process(place(client, "killed", "<a")[1]).kill()
    for _ in range(2):
        with pytest.raises(InferenceServerException, match="SIGKILL"):
            totals(client, "killed", "a")
    assert totals(client, "killed", "<a a>") == [101, 102]
