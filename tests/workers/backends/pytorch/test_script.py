"""TorchScript: Triton's naming rules, and what a module may do with its tensors."""

import numpy as np
import pytest

from shoal.testing import ShoalError
from tests.support.backends import Instance
from tests.support.model_files.torch_models import scripted
from tests.workers.backends.pytorch.configs import inputs, lists, outputs

pytestmark = pytest.mark.torch

TWO = "def forward(self, a, b):\n    return a - b, a + b\n"
XY = inputs("x") + outputs("y")


def unary(*lines, **buffers):
    return scripted("\n    ".join(["def forward(self, x):", *lines]) + "\n", **buffers)


@pytest.mark.parametrize(
    ("listed", "a", "b"),
    [
        (("b", "a"), "a", "b"),
        (("INPUT__1", "INPUT__0"), "INPUT__0", "INPUT__1"),
        (("mod_x__1", "aa_indices__0"), "aa_indices__0", "mod_x__1"),
        (("left", "right"), "left", "right"),
    ],
)
def test_inputs_go_by_argument_name_or_index_or_order(load, listed, a, b):
    model = load(scripted(TWO), inputs(*listed) + outputs("difference", "sum"))
    assert lists(model.infer({a: [5], b: [2]})) == {"difference": [3], "sum": [7]}


def test_names_that_follow_different_rules_go_by_order_with_a_warning(load, caplog):
    model = load(scripted(TWO), inputs("b", "other") + outputs("OUTPUT__1", "sum"))
    assert lists(model.infer({"b": [5], "other": [2]})) == {"OUTPUT__1": [3], "sum": [7]}
    assert "input 'b' is taken as the model's input 0" in caplog.text
    assert "output 'OUTPUT__1' is taken as the model's output 0" in caplog.text


def test_an_indexed_output_may_be_served_alone(load):
    model = load(scripted(TWO), inputs("a", "b") + outputs("OUTPUT__1"))
    assert lists(model.infer({"a": [5], "b": [2]})) == {"OUTPUT__1": [7]}


def test_controls_and_states_go_by_index_as_triton_has_them(load):
    source = "def forward(self, past, x, start):\n    return past + x, past + x + start\n"
    section = """sequence_batching {
        control_input { name: "START__2" control { fp32_false_true: [0, 100] } }
        state { input_name: "IN__0" output_name: "OUT__0" data_type: TYPE_FP32 dims: [1] } }"""
    model = load(scripted(source), inputs("X__1", dims="[1]") + outputs("Y__1") + section)
    assert model.infer({"X__1": [2]}, sequence_id=1, sequence_start=True)["Y__1"] == [102]
    assert model.infer({"X__1": [3]}, sequence_id=1)["Y__1"] == [5]


def test_a_dictionary_takes_whichever_inputs_came(load):
    source = """def forward(self, given: Dict[str, Tensor]):
        return given["x"] * given["scale"] if "scale" in given else given["x"]\n"""
    model = load(scripted(source), inputs("scale", more="optional: true") + XY)
    assert model.infer({"x": [2], "scale": [4]})["y"] == [8]
    assert model.infer({"x": [2]})["y"] == [2]


def test_an_argument_may_be_optional_or_keep_its_default(load):
    source = """def forward(self, x, bias: Optional[Tensor], times: int = 3):
        return x * times if bias is None else x * times + bias\n"""
    model = load(scripted(source), XY + inputs("bias", more="optional: true"))
    assert model.infer({"x": [2]})["y"] == [6]
    assert model.infer({"x": [2], "bias": [1]})["y"] == [7]


@pytest.mark.parametrize(
    ("result", "names"),
    [
        ("[x, x + 1]", ("p", "q")),
        ("(x, (x + 1,))", ("p", "q")),
        ('{"q": x + 1, "p": x}', ("p", "q")),
        ('{"q": x, "p": x + 1}', ("OUTPUT__0", "OUTPUT__1")),
    ],
)
def test_lists_nested_tuples_and_dictionaries_are_outputs(load, result, names):
    model = load(unary(f"return {result}"), inputs("x") + outputs(*names))
    assert lists(model.infer({"x": [1]})) == dict(zip(names, ([1], [2]), strict=True))


def test_strings_are_lists_beside_tensors_and_must_be_utf8(load):
    source = """def forward(self, words: List[str]):
        return [word.upper() for word in words], torch.tensor([len(words)])\n"""
    config = inputs("words", datatype="STRING") + outputs("loud", datatype="STRING")
    model = load(scripted(source), config + outputs("count", datatype="INT64"))
    assert lists(model.infer({"words": ["a", "bc"]})) == {"loud": [b"A", b"BC"], "count": [2]}
    assert model.infer({"words": []}, ["loud"])["loud"].shape == (0,)
    with pytest.raises(ShoalError, match="input 'words' has an element that is not UTF-8"):
        model.infer({"words": [b"\xff"]})


def test_a_model_may_write_to_its_input_and_return_it(write):
    model = Instance(write(unary("return x.mul_(2)"), XY))
    x = np.float32([1, 2])
    assert model.infer(x=x)["y"].tolist() == [2, 4]
    assert x.tolist() == [1, 2]


def test_a_model_may_keep_its_input(load):
    model = load(unary("last = self.last", "self.last = x", "return last", last=[0.0]), XY)
    assert [model.infer({"x": [n]})["y"].item() for n in (1, 2, 3)] == [0, 1, 2]


def test_an_output_that_is_the_models_buffer_is_as_each_request_left_it(write):
    model = Instance(write(unary("return self.total.add_(x)", total=[0.0]), XY))
    responses = model.execute(*[{"x": np.ones(1, np.float32)}] * 3)
    assert [one.outputs["y"].item() for one in responses] == [1, 2, 3]


def test_a_scalar_and_a_transposed_output(load):
    config = inputs("x", dims="[2, 2]") + outputs("sum", dims="[1]") + outputs("t", dims="[2, 2]")
    answer = load(unary("return x.sum(), x.t()"), config).infer({"x": [[1, 2], [3, 4]]})
    assert lists(answer) == {"sum": [10], "t": [[1, 3], [2, 4]]}


@pytest.mark.parametrize(
    ("line", "name", "message"),
    [
        ("return x.long()", "y", "'y' is TYPE_FP32 in the configuration, but .* TYPE_INT64"),
        ("return len(x)", "y", "'y' is TYPE_FP32 in the configuration, but the model gave int"),
        ("return x", "y__1", "'y__1' stands for the model's output 1, .* returned only 1"),
        ('return {"z": x}', "y", "'y' is not among the keys that the model returned: 'z'"),
        (
            "return x.view(7)",
            "y",
            r"^PyTorch failed: shape '\[7\]' is invalid for input of size 1$",
        ),
        ('assert len(x) > 1, "too few"\n    return x', "y", "^PyTorch failed: [\\w: ]*too few$"),
    ],
)
def test_a_failed_run_gives_its_cause_alone(load, line, name, message):
    with pytest.raises(ShoalError, match=message):
        load(unary(line), inputs("x") + outputs(name)).infer({"x": [1]})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "the model's file does not describe its inputs"),
        (inputs("a"), "no input for forward's argument 'b'"),
        (inputs("p", "q", "r"), "input 'r' stands for the model's input 2, .* it has only 2"),
        (inputs("p__0", "q__0"), "'p__0' and 'q__0' both stand for the model's input 0"),
        (inputs("a", "b", more="optional: true"), "'a' is optional, but the model always needs"),
        (inputs("a", "b", datatype="STRING"), "'a' is TYPE_STRING, but .* has the type Tensor"),
        (inputs("a", "b", datatype="STRING") + "max_batch_size: 2 ", r"only as a flat List\[str\]"),
    ],
)
def test_a_config_that_forward_cannot_take_does_not_load(load, config, message):
    with pytest.raises(ShoalError, match=message):
        load(scripted(TWO), config + outputs("y"))


def test_a_state_dict_is_refused_with_the_ways_to_save_a_model(torch, load, tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "weights")
    with pytest.raises(ShoalError, match=r"1/model.pt was written by torch.save.*torch.jit.save"):
        load((tmp_path / "weights").read_bytes(), XY)
