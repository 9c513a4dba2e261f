"""The `fil`, `openvino` and `tensorflow` backends together, in one real server."""

import subprocess

import numpy as np
import pytest
import tritonclient.grpc as grpc

from tests.support.backends import onnx_model, write_model
from tests.support.configs import parameter
from tests.support.model_files.openvino_models import ir_files, read
from tests.support.model_files.tensorflow_models import saved_function
from tests.support.model_files.tree_models import ROWS, saved, trained
from tests.support.server import SHOAL, Server, tensor

pytestmark = pytest.mark.backends

LIBRARIES = ("xgboost", "lightgbm", "sklearn")
STEP = """{ model_name: "%s" model_version: -1
    input_map { key: "%s" value: "%s" } output_map { key: "%s" value: "%s" } }"""
STEPS = [
    ("xgboost", "input__0", "rows", "output__0", "scores"),
    ("negate", "x", "scores", "y", "negated"),
    ("largest", "x", "negated", "y", "least"),
]
CHAIN = f"""platform: "ensemble" max_batch_size: 4
    input {{ name: "rows" data_type: TYPE_FP32 dims: [6] }}
    output {{ name: "least" data_type: TYPE_INT64 dims: [1] }}
    ensemble_scheduling {{ step [{", ".join(STEP % each for each in STEPS)}] }}"""
RANKING = f"""platform: "ensemble" max_batch_size: 4
    input {{ name: "rows" data_type: TYPE_FP32 dims: [6] }}
    output {{ name: "copy" data_type: TYPE_FP32 dims: [1] }}
    ensemble_scheduling {{ step [{STEP % ("ranker", "input__0", "rows", "output__0", "ranks")},
        {STEP % ("column", "INPUT0", "ranks", "OUTPUT0", "copy")}] }}"""
COLUMN = """backend: "identity" max_batch_size: 4
    input { name: "INPUT0" data_type: TYPE_FP32 dims: [1] }
    output { name: "OUTPUT0" data_type: TYPE_FP32 dims: [1] }"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    import tensorflow as tf

    root = tmp_path_factory.mktemp("models")
    for library in LIBRARIES:
        model_type, files = saved(trained(library, "multi-class"))
        config = 'backend: "fil" instance_group [{ kind: KIND_AUTO }]'
        config += parameter("model_type", model_type) + parameter("predict_proba", "true")
        write_model(root / library, config, files)
    negate = read(onnx_model("g (float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }"))
    write_model(root / "negate", "max_batch_size: 4", ir_files(negate))
    files = saved_function(lambda x: {"y": tf.argmax(x, 1)[:, None]}, x=([None, 3], tf.float32))
    write_model(root / "largest", "", files)
    write_model(root / "chain", CHAIN, {"1/.keep": ""})
    write_model(root / "ranker", 'backend: "fil"', saved(trained("xgboost", "regression"))[1])
    write_model(root / "column", COLUMN, {"1/.keep": ""})
    write_model(root / "ranking", RANKING, {"1/.keep": ""})
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository, "--strict-outputs=true", grpc=True) as server:
        yield server


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_forest_answers_tritons_client(server, library):
    rows = grpc.InferInput("input__0", ROWS.shape, "FP32").set_data_from_numpy(ROWS)
    with grpc.InferenceServerClient(server.grpc_url) as client:
        scores = client.infer(library, [rows]).as_numpy("output__0")
    expected = trained(library, "multi-class").predict_proba(ROWS)
    np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_the_three_backends_are_steps_of_one_ensemble(server):
    rows = ROWS[1:4]
    reply = server.infer("chain", tensor("rows", "FP32", [3, 6], rows.ravel().tolist()))
    expected = trained("xgboost", "multi-class").predict_proba(rows).argmin(axis=1)
    assert reply.outputs == {"least": expected.tolist()}


def test_one_value_a_row_is_a_vector_for_a_client_and_a_column_for_a_step_that_wants_one(server):
    expected = trained("xgboost", "regression").predict(ROWS[:3])
    with grpc.InferenceServerClient(server.grpc_url) as client:
        for model, given, wanted, shape in [
            ("ranker", "input__0", "output__0", (3,)),
            ("ranking", "rows", "copy", (3, 1)),
        ]:
            rows = grpc.InferInput(given, [3, 6], "FP32").set_data_from_numpy(ROWS[:3])
            values = client.infer(model, [rows]).as_numpy(wanted)
            np.testing.assert_allclose(values, expected.reshape(shape), atol=1e-6, strict=True)


def test_check_reads_every_model_and_finds_a_mistake(repository, tmp_path):
    wrong = 'input { name: "x" data_type: TYPE_FP32 dims: [5] } max_batch_size: 4'
    (write_model(tmp_path / "wrong", wrong, {}) / "1").symlink_to(repository / "largest/1")
    argv = [*SHOAL, "check", repository, tmp_path / "wrong"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 1
    assert (result.stdout + result.stderr).count("config.pbtxt:") == 1, result.stdout
    assert "has 5 on axis 0 of dims, but the model fixes it at 3" in result.stdout + result.stderr
