"""`runtime: "model.py"`: a module in Python, with its weights beside it."""

import io

import numpy as np
import pytest

from shoal.testing import ShoalError
from tests.support.configs import parameter
from tests.workers.backends.pytorch.configs import inputs, outputs

pytestmark = pytest.mark.torch

SOURCE = """import torch
from torch.nn import Dropout
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = torch.nn.Linear(2, 2), Dropout()
    def forward(self, a, b):
        return self.drop(self.linear(a)) - b, torch.full((len(a), 2), torch.compiler.is_compiling())
"""
TENSORS = inputs("INPUT__1", "INPUT__0") + outputs("y") + outputs("compiled", datatype="BOOL")
CONFIG = f'runtime: "model.py" max_batch_size: 4 {TENSORS}'


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("more", "is_compiled"),
    [("", True), (parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", r"{\"disable\": true}"), False)],
    ids=["compiled", "disabled"],
)
def test_it_gets_its_weights_and_its_inputs_in_order(torch, load, more, is_compiled):
    linear, weights = torch.nn.Linear(2, 2), io.BytesIO()
    torch.save(linear.state_dict(prefix="linear."), weights)
    model = load({"1/model.py": SOURCE, "1/model.pt": weights.getvalue()}, CONFIG + more)
    answer = model.infer({"INPUT__1": [[1, 2]], "INPUT__0": [[10, 20]]})
    expected = linear(torch.tensor([[1.0, 2]])).detach().numpy() - [10, 20]
    np.testing.assert_allclose(answer["y"], expected, rtol=1e-5)
    assert answer["compiled"].tolist() == [[is_compiled] * 2]


@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        ("import torch", CONFIG, "1/model.py must define a subclass of torch.nn.Module"),
        ("\n1 / 0", CONFIG, "1/model.py, line 2: ZeroDivisionError"),
        (SOURCE, TENSORS + 'default_model_filename: "model.py"', 'add runtime: "model.py"'),
        (SOURCE, CONFIG + parameter("EXECUTION_ENV_PATH", "e.tar.gz"), "server's own environment"),
    ],
    ids=["no class", "raises", "no runtime", "environment"],
)
def test_what_cannot_be_loaded_says_why(load, source, config, message):
    with pytest.raises(ShoalError, match=message):
        load({"1/model.py": source}, config)
