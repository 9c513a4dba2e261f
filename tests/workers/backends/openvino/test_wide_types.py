"""OpenVINO gives the right value, or an error that says why it cannot."""

import numpy as np
import pytest

from shoal.testing import Model, ShoalError
from shoal.workers.backends.openvino.library import import_openvino
from tests.support.backends import Instance, onnx_model, write_model
from tests.support.configs import parameter
from tests.support.model_files.openvino_models import ir_files, read

pytestmark = pytest.mark.backends


@pytest.fixture
def write(tmp_path):
    def write(graph, config=""):
        files = {"1/model.onnx": onnx_model(graph)} if isinstance(graph, str) else ir_files(graph)
        return write_model(tmp_path / "m", f'backend: "openvino" {config}', files)

    return write


def graph(kind, operation, constant=1, result=None):
    return f"""g ({kind}[N] x) => ({result or kind}[M] y) <{kind}[1] c = {{{constant}}}>
        {{ y = {operation} }}"""


@pytest.mark.parametrize(
    ("kind", "value"), [("uint64", 2**40 + 1), ("uint32", 2**31), ("int64", -(2**31) - 1)]
)
def test_an_input_beyond_int32_is_refused(write, kind, value):
    with Model(write(graph(kind, "Add(x, c)"))) as model:
        assert model.infer({"x": [2**30]})["y"].tolist() == [2**30 + 1]
        with pytest.raises(ShoalError, match="input 'x' has a value beyond INT32"):
            model.infer({"x": [value]})


@pytest.mark.parametrize(
    ("model", "small", "answer", "large", "words"),
    [
        (graph("int64", "Mul(x, x)"), [-7], [49], [10**5], "Multiply .* in place of 10000000000"),
        (graph("uint64", "Add(x, x)"), [7], [14], [2**31 - 1], "in place of 4294967294"),
        (graph("int32", "Div(x, c)"), [-7], [-7], [2**24 + 1], "Divide .* in place of 16777217"),
        (graph("int64", "Mod(x, c)", 10), [-7], [3], [2**24 + 1], "in place of 7"),
        (graph("int32", "ReduceSum(x)"), [1, 2], [3], [2**24, 1], "in place of 16777217"),
        (graph("int64", "Mod <fmod = 1> (c, x)", 7), [4], [3], [0], "divides an integer by zero"),
        (graph("uint8", "Add(x, x)"), [7], [14], [200], "in place of 144"),
        (graph("float", "Cast <to = 7> (x)", 1, "int64"), [-7.9], [-7], [1e10], "of 10000000000"),
    ],
)
def test_an_operation_that_openvino_gets_wrong_fails(write, model, small, answer, large, words):
    with Model(write(model)) as served:
        with pytest.raises(ShoalError, match=words):
            served.infer({"x": large})
        assert served.infer({"x": small})["y"].tolist() == answer


def test_the_integers_of_a_text_model_pass(write):
    text = """g (int64[N, S] x) => (float[N, S] y, int64[N, 1] best, int64[N, R] rest)
        <float[4] table = {0.5, 1.5, 2.5, 3.5}, int64 zero = {0}, int64 one = {1},
         int64[1] first = {1}, int64[1] end = {9223372036854775807}>
        {
            padding = Equal(x, zero)
            real = Not(padding)
            mask = Cast <to = 7> (real)
            counts = CumSum(mask, one)
            places = Mul(counts, mask)
            chosen = Where(padding, zero, places)
            y = Gather(table, chosen)
            best = ArgMax <axis = 1> (x)
            rest = Slice(x, first, end, first)
        }"""
    with Model(write(text, "max_batch_size: 4")) as model:
        outputs = model.infer({"x": [[5, 9, 0]]})
    assert [one.tolist() for one in outputs.values()] == [[[1.5, 2.5, 0.5]], [[1]], [[9, 0]]]


def test_a_constant_beyond_int32_is_refused_at_load(write):
    with pytest.raises(ShoalError, match="constant 'c' has a value beyond INT32"):
        Model(write(graph("int64", "Gather(c, x)", 10**10)))


def test_fp64_is_computed_in_fp32_only_if_the_configuration_accepts_that(write):
    with pytest.raises(ShoalError, match="'x' is FP64, which OpenVINO would compute in FP32"):
        Model(write(graph("double", "Neg(x)")))
    with Model(write(graph("double", "Neg(x)"), parameter("shoal.fp64_as_fp32", "true"))) as model:
        assert model.infer({"x": [0.1]})["y"].tolist() == [-float(np.float32(0.1))]
        with pytest.raises(ShoalError, match="input 'x' has the value 1e"):
            model.infer({"x": [1e300]})


@pytest.mark.parametrize(
    ("kind", "side", "datatype", "value"),
    [
        ("float", "output", "FP16", 70000),
        ("float", "input", "INT32", 2**24 + 1),
        ("float16", "input", "FP32", 70000),
        ("int32", "output", "UINT8", 256),
        ("int32", "input", "INT64", 2**32),
    ],
)
def test_a_value_that_the_configurations_datatype_would_change_fails(
    write, kind, side, datatype, value
):
    name = "x" if side == "input" else "y"
    config = f'{side} {{ name: "{name}" data_type: TYPE_{datatype} }}'
    with Model(write(graph(kind, "Abs(x)"), config)) as model:
        assert model.infer({"x": [-200]})["y"].tolist() == [200]
        with pytest.raises(ShoalError, match=f"{side} '{name}' has the value {value}"):
            model.infer({"x": [value]})


@pytest.mark.parametrize("device", ["CPU", "AUTO"])
def test_no_device_chooses_a_lower_precision(write, device):
    dense = "g (float[1, 2] x) => (float[1, 1] y) <float[2, 1] w = {1, 1}> { y = MatMul(x, w) }"
    model = Instance(write(dense, parameter("TARGET_DEVICE", device)))
    assert model.backend._options.properties["EXECUTION_MODE_HINT"] == "ACCURACY"
    assert model.infer(x=np.float32([[70001, 0.5]]))["y"].tolist() == [[70001.5]]


def test_a_written_zero_keeps_batching_off_whatever_the_layouts_say(write):
    model = read(onnx_model("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"))
    for port in model.inputs + model.outputs:
        port.get_node().set_layout(import_openvino().Layout("NC"))
    assert Instance(write(model, "max_batch_size: 0")).spec.max_batch_size == 0


def test_a_variable_carries_nothing_from_one_request_to_the_next(write):
    openvino = import_openvino()
    ops = openvino.opset13
    x = ops.parameter([1], np.float32, name="x")
    kept = ops.read_value(ops.constant(np.float32([0])), "total", np.float32, [1])
    total = ops.add(kept, x)
    total.output(0).set_names({"y"})
    model = openvino.Model([ops.result(total)], [ops.assign(total, "total")], [x], "sum")
    with Model(write(model)) as served:
        assert [served.infer({"x": [5]})["y"].tolist() for _ in range(2)] == [[5], [5]]
    sequenced = "max_batch_size: 0 sequence_batching { %s }"
    with Model(write(model, sequenced % "")) as served:
        steps = [
            served.infer({"x": [5]}, sequence_id=1, sequence_start=n % 2 == 0) for n in range(4)
        ]
    assert [one["y"].item() for one in steps] == [5, 10, 5, 10]
    with pytest.raises(ShoalError, match="2 sequences would share"):
        Model(write(model, sequenced % "oldest { max_candidate_sequences: 2 }"))
