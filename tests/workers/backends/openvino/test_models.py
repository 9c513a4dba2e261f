"""Loading, reshaping and running OpenVINO models."""

import subprocess
import sys

import numpy as np
import pytest

from shoal.testing import Model, ShoalError
from shoal.workers.backends.openvino.library import import_openvino
from tests.support.backends import Instance, onnx_model, write_model
from tests.support.configs import parameter
from tests.support.model_files.openvino_models import ir_files, read

pytestmark = pytest.mark.backends

ROWS = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)
WEIGHTS = np.float32([[0.1234567, 2, -3], [4, 0.7654321, 6]])
X = 'input { name: "x" data_type: TYPE_FP32 dims: [2] }'


def dense(rows="N"):
    values = ", ".join(map(str, WEIGHTS.flat))
    return onnx_model(f"""g (float[{rows}, 2] x) => (float[{rows}, 3] y)
        <float[2, 3] w = {{{values}}}> {{ h = MatMul(x, w) y = Tanh(h) }}""")


@pytest.fixture
def write(tmp_path):
    def write(model, config="", **parameters):
        config += "".join(parameter(*each) for each in parameters.items())
        files = model if isinstance(model, dict) else {"1/model.onnx": model}
        return write_model(tmp_path / "m", f'backend: "openvino" {config}', files)

    return write


def check_dense(directory, *sizes):
    with Model(directory) as model:
        for size in sizes:
            expected = np.tanh(ROWS[:size] @ WEIGHTS)
            np.testing.assert_allclose(model.infer({"x": ROWS[:size]})["y"], expected, atol=1e-5)
        return model.config


def compiled_property(directory, name):
    return Instance(directory).backend._request.get_compiled_model().get_property(name)


@pytest.mark.parametrize("form", ["ir", "onnx"])
def test_it_gives_openvinos_own_predictions(write, form):
    own = import_openvino().compile_model(read(dense()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    with Model(write(ir_files(read(dense())) if form == "ir" else dense())) as model:
        np.testing.assert_allclose(model.infer({"x": ROWS})["y"], own(ROWS)["y"], rtol=1e-6)


def test_without_layouts_a_variable_first_axis_is_not_a_batch(write):
    config = check_dense(write(dense()), 8)
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 2])


def test_with_layouts_even_a_fixed_first_axis_is_a_batch(write):
    model = read(dense(1))
    for port in model.inputs + model.outputs:
        port.get_node().set_layout(import_openvino().Layout("NC"))
    config = check_dense(write(ir_files(model)), 1, 4)
    assert (config["max_batch_size"], config["output"][0]["dims"]) == (4, [3])
    assert "dynamic_batching" in config


@pytest.mark.parametrize("skips", ["NO", "YES"])
def test_a_model_exported_for_one_row_takes_batches_of_any_size(write, skips):
    parameters = {"SKIP_OV_DYNAMIC_BATCHSIZE": skips, "ENABLE_BATCH_PADDING": "YES"}
    check_dense(write(dense(1), f"max_batch_size: 8 {X}", **parameters), 8, 3, 1)


def flattening(rows):
    return onnx_model(f"""g (float[{rows}, 2] x) => (float[{rows}, 2] y)
        <int64[2] shape = {{{rows}, 2}}> {{ h = Neg(x) y = Reshape(h, shape) }}""")


@pytest.mark.parametrize("rows", [4, 6])
def test_a_batch_is_padded_for_a_graph_that_fixes_its_rows(write, rows):
    with Model(write(flattening(rows), "max_batch_size: 4")) as model:
        assert model.infer({"x": ROWS[:3]})["y"].tolist() == (-ROWS[:3]).tolist()


def test_a_graph_that_cannot_batch_says_so(write):
    with pytest.raises(ShoalError, match=r"cannot batch input 'x'.* fixed at 1"):
        Model(write(flattening(1), "max_batch_size: 4"))


@pytest.mark.parametrize(("rows", "dims"), [(0, [-1, -1]), (4, [-1])])
def test_inputs_are_reshaped_on_request(write, rows, dims):
    graph = onnx_model("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }")
    config = f'max_batch_size: {rows} input {{ name: "x" data_type: TYPE_FP32 dims: {dims} }}'
    with Model(write(graph, config, RESHAPE_IO_LAYERS="yes")) as model:
        assert model.infer({"x": ROWS.T})["y"].tolist() == (-ROWS.T).tolist()


def test_datatypes_are_converted_to_those_of_the_configuration(write):
    config = (
        """input { name: "x" data_type: TYPE_UINT8 } output { name: "y" data_type: TYPE_FP16 }"""
    )
    with Model(write(dense(), config)) as model:
        y = model.infer({"x": np.uint8([[1, 0]])})["y"]
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, np.tanh(WEIGHTS[:1]), rtol=1e-3)


def test_an_int64_that_openvino_would_cut_short_is_refused(write):
    with Model(write(onnx_model("g (int64[N] x) => (int64[N] y) { y = Neg(x) }"))) as model:
        assert model.infer({"x": [2**31 - 1]})["y"].tolist() == [1 - 2**31]
        with pytest.raises(ShoalError, match="input 'x' has a value beyond INT32"):
            model.infer({"x": [0, 2**31]})


def test_a_scalar_has_dims_of_1(write):
    with Model(write(onnx_model("g (float x) => (float y) { y = Neg(x) }"))) as model:
        assert model.infer({"x": [2]})["y"].tolist() == [-2]


def test_a_tensor_answers_to_any_of_its_names_and_gets_one_if_it_has_none(write):
    model = read(dense())
    model.input().get_tensor().add_names({"z"})
    model.output().get_tensor().set_names(set())
    with Model(write(ir_files(model), 'input { name: "z" }')) as served:
        (y,) = served.infer({"z": ROWS}).values()
    np.testing.assert_allclose(y, np.tanh(ROWS @ WEIGHTS), atol=1e-5)


def test_a_failed_run_names_its_cause_and_harms_nothing(write):
    graph = onnx_model("g (float[A] x, float[B] z) => (float[C] y) { y = Add(x, z) }")
    with Model(write(graph)) as model:
        with pytest.raises(ShoalError, match="Add") as raised:
            model.infer({"x": [1, 2], "z": [1, 2, 3]})
        assert "Exception from" not in raised.value.message
        assert model.infer({"x": [1, 2], "z": [1, 2]})["y"].tolist() == [2, 4]


def test_it_uses_its_share_of_the_cores_and_one_stream(write, caplog):
    directory = write(dense(), NUM_STREAMS="12", PERFORMANCE_HINT="THROUGHPUT")
    assert compiled_property(directory, "INFERENCE_NUM_THREADS") == 1
    assert compiled_property(directory, "NUM_STREAMS") == 1
    assert "'NUM_STREAMS' is ignored" in caplog.text
    assert "'PERFORMANCE_HINT' is ignored" in caplog.text


@pytest.mark.parametrize(
    ("config", "parameters", "words"),
    [
        ("", {"NUM_STREAMS": "many"}, "NUM_STREAMS cannot be 'many'"),
        ("", {"INFERENCE_NUM_THREADS": "two"}, "write a whole number"),
        ("", {"TARGET_DEVICE": "abacus"}, "for ABACUS (there is CPU"),
        ("", {"CPU_EXTENSION_PATH": "none.so"}, "list the model's inputs and outputs"),
        (
            X + 'output { name: "y" data_type: TYPE_FP32 dims: [3] } max_batch_size: 2',
            {"CPU_EXTENSION_PATH": "none.so"},
            "none.so",
        ),
        ('input { name: "x" dims: [1, 5] }', {"RESHAPE_IO_LAYERS": "YES"}, "cannot be reshaped"),
        ('output { name: "y" data_type: TYPE_INT32 }', {}, "write data_type: TYPE_FP32"),
        ('input { name: "X" data_type: TYPE_FP32 dims: [1] }', {}, "'X' is not in the model"),
    ],
)
def test_a_mistake_names_its_hint(write, config, parameters, words):
    with pytest.raises(ShoalError) as raised:
        Model(write(dense(), config, **parameters))
    assert words in raised.value.message


def test_missing_weights_are_named(write):
    files = ir_files(read(dense()))
    del files["1/model.bin"]
    with pytest.raises(ShoalError, match=r"there is no model\.bin beside it"):
        Model(write(files))


@pytest.mark.parametrize("name", ["openvino_model.xml", "net.onnx"])
def test_a_file_of_another_name_is_pointed_out_and_the_hint_works(write, name):
    files = ir_files(read(dense())) if ".xml" in name else {"1/model.onnx": dense()}
    files = {old.replace("model", name.partition(".")[0]): data for old, data in files.items()}
    hint = f'default_model_filename: "{name}"'
    with pytest.raises(ShoalError, match=hint):
        Model(write(files))
    check_dense(write(files, hint), 2)


def test_an_ir_that_windows_saved_loads(write):
    files = ir_files(read(dense()))
    files["1/model.xml"] = b"\xef\xbb\xbf" + files["1/model.xml"].replace(b"\n", b"\r\n")
    check_dense(write(files), 2)


def test_loading_a_model_starts_no_telemetry(write, tmp_path):
    """The hook refuses every use of the network, so that not even a failure reports anything."""
    script = """
import sys
uses = []
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        uses.append(event)
        raise OSError(event)
sys.addaudithook(refuse)
from shoal.testing import Model
Model(sys.argv[1]).close()
print(uses, [name for name in sys.modules if name.startswith("openvino_telemetry.")])
"""
    (home := tmp_path / "home").mkdir()
    argv = [sys.executable, "-P", "-c", script, write(dense())]
    result = subprocess.run(argv, env={"HOME": str(home)}, capture_output=True, text=True)
    assert result.stdout == "[] []\n", result.stderr
    assert not list(home.iterdir())
