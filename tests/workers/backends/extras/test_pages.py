"""The models that the manual's pages write do load and answer."""

import re

import numpy as np
import pytest

from shoal.testing import Model
from shoal.workers.backends.openvino.library import import_openvino
from tests.support.backends import onnx_model
from tests.support.paths import ROOT

pytestmark = pytest.mark.backends

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Run a page's Python in an empty folder, and give its variables."""
    monkeypatch.chdir(tmp_path)

    def follow(page):
        variables = {}
        exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())[1], variables)
        return variables

    return follow


def test_the_page_on_tensorflow(follow, tmp_path):
    net = follow("docs/backends/tensorflow.md")["net"]
    with Model(tmp_path / "models/net") as model:
        np.testing.assert_allclose(model.infer({"x": X})["output_0"], net(X), atol=1e-5)


def test_the_page_on_openvino(follow, tmp_path):
    import_openvino()  # Without its telemetry.
    graph = onnx_model("net (float[N, 4] x) => (float[N, 4] y) { y = Add(x, x) }")
    (tmp_path / "net.onnx").write_bytes(graph.SerializeToString())
    follow("docs/backends/openvino.md")
    with Model(tmp_path / "models/net") as model:
        assert model.config["backend"] == "openvino"
        assert model.infer({"x": X})["y"].tolist() == [[2, 4, 6, 8]]
