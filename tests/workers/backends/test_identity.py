import numpy as np
import pytest

from shoal.config.model import InstanceSpec
from shoal.errors import ConfigError
from shoal.workers.backends import Context, identity
from tests.support.backends import Instance, write_model

PAIRS = """
max_batch_size: 4
input { name: "INPUT0" data_type: TYPE_FP32 dims: [-1] }
input { name: "INPUT1" data_type: TYPE_STRING dims: [-1, 2] optional: true }
output { name: "OUTPUT1" data_type: TYPE_STRING dims: [-1, 2] }
output { name: "OUTPUT0" data_type: TYPE_FP32 dims: [-1] }
"""
NUMBERS = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


@pytest.fixture
def load(tmp_path):
    return lambda config: Instance(write_model(tmp_path / "m", f'backend: "identity" {config}', {}))


@pytest.fixture
def sleeps(monkeypatch):
    sleeps = []
    monkeypatch.setattr(identity.time, "sleep", sleeps.append)
    return sleeps


def test_each_input_comes_back_under_its_number_without_any_file(load):
    words = np.array([[[b"a", b"b"]], [[b"c", b"\0"]]], object)
    outputs = load(PAIRS).infer(INPUT0=NUMBERS, INPUT1=words)
    assert outputs["OUTPUT0"].tolist() == NUMBERS.tolist()
    assert outputs["OUTPUT1"].tolist() == words.tolist()


def test_an_input_that_is_left_out_gives_zeros(load):
    assert load(PAIRS).infer(INPUT0=NUMBERS)["OUTPUT1"].tolist() == [[[b"", b""]]] * 2


def test_it_waits_once_while_loading_and_once_for_each_batch(load, sleeps):
    instance = load(f"""{PAIRS}
        parameters {{ key: "creation_delay_sec" value {{ string_value: "2" }} }}
        parameters {{ key: "execute_delay_ms" value {{ string_value: "30" }} }}""")
    instance.execute({"INPUT0": NUMBERS}, {"INPUT0": NUMBERS})
    assert sleeps == [2, 0.03]


def test_later_instances_can_be_made_slower(tmp_path, sleeps):
    values = {"execute_delay_ms": "10", "instance_wise_delay_multiplier": "4"}
    config = {"parameters": {key: {"string_value": text} for key, text in values.items()}}
    for place in range(3):
        context = Context("m", 1, tmp_path, InstanceSpec(f"m_0_{place}"), 1)
        identity.IdentityBackend(context, config).execute([])
    assert sleeps == [0.01, 0.04, 0.08]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PAIRS.replace("OUTPUT0", "OUTPUT7"), "'OUTPUT7' has no input to copy"),
        (PAIRS.replace("FP32", "INT8", 1), r"'OUTPUT0' is FP32 \[-1\], and 'INPUT0' is INT8"),
        ('parameters { key: "execute_delay_ms" value { string_value: "-1" } }', "cannot be '-1'"),
    ],
)
def test_what_it_cannot_do_is_a_load_error(load, config, message):
    with pytest.raises(ConfigError, match=message):
        load(config)
