"""PyTorch loads a large file from the release store's links."""

import pytest

from tests.support.backends import write_model
from tests.support.model_files.torch_models import scripted
from tests.support.server import Server, tensor

pytestmark = pytest.mark.torch

CONFIG = """input { name: "x" data_type: TYPE_INT64 dims: 1 }
output { name: "y" data_type: TYPE_INT64 dims: 1 }"""


@pytest.mark.parametrize("budget", ["1GiB", "1"], ids=["stored", "pinned"])
def test_a_large_module_loads(tmp_path, budget):
    module = scripted("def forward(self, x):\n    return self.w[x]\n", w=list(range(1 << 18)))
    write_model(tmp_path / "m", CONFIG, {"1/model.pt": module})
    with Server(tmp_path, f"--release-budget={budget}") as server:
        assert ("has no room" in server.log) == (budget == "1")
        assert server.infer("m", tensor("x", "INT64", [1], [7])).outputs == {"y": [7]}
