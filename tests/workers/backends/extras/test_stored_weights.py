"""OpenVINO and TensorFlow load weights from the release store's links."""

import numpy as np
import onnx
import pytest

from tests.support.backends import onnx_model, write_model
from tests.support.model_files.openvino_models import ir_files, read
from tests.support.model_files.tensorflow_models import exported
from tests.support.server import Server, tensor

pytestmark = pytest.mark.backends

WEIGHTS = np.arange(1 << 19, dtype=np.float32)


def save_lookup(path):
    import tensorflow as tf

    module = tf.Module()
    module.weights = tf.Variable(WEIGHTS)
    function = tf.function(lambda x: {"y": tf.gather(module.weights, x)}, autograph=False)
    signature = function.get_concrete_function(tf.TensorSpec([1], tf.int32, "x"))
    tf.saved_model.save(module, path, signature)


@pytest.mark.parametrize("budget", ["1GiB", "1"], ids=["stored", "pinned"])
def test_large_weights_load(tmp_path, budget):
    lookup = onnx_model("g (int32[1] x) => (float[1] y) { y = Gather(w, x) }")
    lookup.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    write_model(tmp_path / "openvino", "", ir_files(read(lookup)))
    write_model(tmp_path / "tensorflow", "", exported(save_lookup))
    with Server(tmp_path, f"--release-budget={budget}") as server:
        assert ("has no room" in server.log) == (budget == "1")
        for name in ("openvino", "tensorflow"):
            assert server.infer(name, tensor("x", "INT32", [1], [7])).outputs == {"y": [7]}
