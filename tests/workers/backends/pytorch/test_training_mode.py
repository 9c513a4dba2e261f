"""A model that was saved in training mode is not served in it, unless its configuration asks."""

import io

import numpy as np
import pytest

from shoal.testing import ShoalError
from tests.support.configs import parameter

pytestmark = pytest.mark.torch

CONFIG = """max_batch_size: 8
input { name: "INPUT__0" data_type: TYPE_FP32 dims: [16] }
output { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [16] }
"""
KEEP = parameter("shoal.training_mode", "true")
ROWS = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)


@pytest.fixture
def net(torch):
    nn = torch.nn
    return nn.Sequential(
        nn.BatchNorm1d(16),
        nn.BatchNorm1d(16, track_running_stats=False),
        nn.Dropout(),
        nn.RReLU(),
        nn.TransformerEncoderLayer(16, 2, 16, dropout=0.5),
    )


def answer(model):
    return model.infer({"INPUT__0": ROWS})["OUTPUT__0"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_torchscript_runs_in_evaluation_mode(torch, load, net, form):
    x = torch.from_numpy(ROWS)
    module = (
        torch.jit.trace(net, x, check_trace=False) if form == "traced" else torch.jit.script(net)
    )
    saved = (torch.jit.freeze(module.eval()) if form == "frozen" else module).save_to_buffer()
    expected = net.eval()(x).detach().numpy()
    np.testing.assert_allclose(answer(load(saved, CONFIG)), expected, atol=1e-4)
    if form != "frozen":
        assert not np.allclose(answer(load(saved, CONFIG + KEEP)), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_dropout_that_was_written_to_stay_on_stays_on(torch, load):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.dropout(x, training=True)

    saved = torch.jit.trace(Noisy().eval(), torch.ones(1, 16), check_trace=False).save_to_buffer()
    assert (answer(load(saved, CONFIG)) == 0).any()


def test_a_program_that_was_exported_in_training_mode_is_refused(torch, load, net):
    def exported():
        archive, shapes = io.BytesIO(), [{0: torch.export.Dim("rows", min=2, max=8)}]
        example = (torch.from_numpy(ROWS),)
        torch.export.save(torch.export.export(net, example, dynamic_shapes=shapes), archive)
        return archive.getvalue()

    training = exported()
    with pytest.raises(ShoalError, match="batch_norm was exported in training mode"):
        load(training, CONFIG, "model.pt2")
    assert answer(load(training, CONFIG + KEEP, "model.pt2")).shape == ROWS.shape
    expected = net.eval()(torch.from_numpy(ROWS)).detach().numpy()
    np.testing.assert_allclose(answer(load(exported(), CONFIG, "model.pt2")), expected, atol=1e-4)
