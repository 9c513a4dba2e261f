"""PyTorch's formats on the GPU, held to torch's own answers on the CPU.

`make test-torch` runs these on the fake driver, where the models fall back to the CPU.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.backends import write_model
from tests.support.model_files.torch_models import compiled, export, saved
from tests.support.server import Server, tensor, wait_for

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

CONFIG = """backend: "pytorch" max_batch_size: 8
dynamic_batching { max_queue_delay_microseconds: 2000 }
input { name: "INPUT__0" data_type: TYPE_FP32 dims: [3, 8, 8] }
input { name: "INPUT__1" data_type: TYPE_INT64 dims: [1] }
output { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [144] }
output { name: "OUTPUT__1" data_type: TYPE_BF16 dims: [3, 8, 8] }
"""


@pytest.fixture(scope="module")
def net():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bias = torch.nn.Conv2d(3, 4, 3), torch.nn.Embedding(4, 144)

        def forward(self, x, index):
            y = self.conv(x.mul_(2)).flatten(1) + self.bias(index[:, 0])
            return y, x.transpose(2, 3).to(torch.bfloat16)

    return Net().eval()


@pytest.fixture(scope="module")
def server(machine, net, tmp_path_factory):
    import torch

    def program(device):
        rows = {0: torch.export.Dim("rows", max=8)}
        examples = torch.ones(2, 3, 8, 8, device=device), torch.ones(2, 1, device=device).long()
        return export(copy.deepcopy(net).to(device), examples, dynamic_shapes=[rows, rows])

    home, own = tmp_path_factory.mktemp("pytorch"), "cuda" if machine.is_real else "cpu"
    script = {"1/model.pt": torch.jit.script(net).save_to_buffer()}
    for name, (kind, files) in {
        "script": ("GPU", script),
        "exported": ("GPU", {"1/model.pt2": saved(program("cpu"))}),
        "aoti": ("GPU", {"1/model.pt2": compiled(program(own))}),
        "placed": ("MODEL", {"1/model.pt2": saved(program(own))}),
    }.items():
        config = f"{CONFIG} instance_group {{ kind: KIND_{kind} gpus: [0] }}"
        write_model(home / name, config, files)
    with Server(home, f"--cpu-fallback={not machine.is_real}", env=machine.env) as server:
        yield server


def infer(server, model, x, index):
    return server.infer(
        model,
        tensor("INPUT__0", "FP32", x.shape, x.ravel().tolist()),
        tensor("INPUT__1", "INT64", [len(x), 1], [index] * len(x)),
    )


def assert_agrees_with_torch(server, net, model):
    import torch

    def compare(seed):
        x = np.random.default_rng(seed).normal(size=(seed % 3 + 1, 3, 8, 8)).astype(np.float32)
        outputs = infer(server, model, x, seed % 4).outputs
        with torch.no_grad():
            y, narrow = net(torch.tensor(x), torch.full((len(x), 1), seed % 4))
        np.testing.assert_allclose(outputs["OUTPUT__0"], y.flatten(), atol=0.02)  # For TF32.
        np.testing.assert_allclose(outputs["OUTPUT__1"], narrow.float().flatten(), rtol=0.01)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(compare, range(30)))


@pytest.mark.parametrize("model", ["script", "exported", "aoti", "placed"])
def test_batches_agree_with_torch(machine, server, net, model):
    assert_agrees_with_torch(server, net, model)
    assert ("runs on the CPU" in server.log) != machine.is_real
    assert "could not be pinned" not in server.log


def test_an_index_out_of_range_fails_one_request_and_serving_goes_on(server, net):
    """On a GPU that is a device-side assertion, which costs the worker its context."""
    x = np.ones((1, 3, 8, 8), np.float32)
    assert infer(server, "script", x, 99).status >= 500
    wait_for(lambda: infer(server, "script", x, 0).status == 200, "a worker that answers")
    assert_agrees_with_torch(server, net, "script")
