"""What the ONNX backend makes of a configuration: completing it, checking it, and its options."""

import os
import sys

import numpy as np
import onnx
import pytest

from shoal.cli.main import run_command
from shoal.config.model import InstanceSpec, TensorSpec
from shoal.errors import ConfigError, ShoalError
from shoal.workers.backends import Context
from shoal.workers.backends.onnx.options import read_options
from tests.support.backends import Instance, onnx_model, write_model

NEGATE = "g (float[N, 3] pixels) => (float[N, 3] y) { y = Neg(pixels) }"
FIXED = "g (float[2, 3] pixels) => (float[2, 3] y) { y = Neg(pixels) }"
OUTPUT = 'output { name: "y" data_type: TYPE_FP32 dims: [3] }'


def negate_config(dims="[3]", name="pixels", data_type="TYPE_FP32", extra=""):
    tensor = f'name: "{name}" data_type: {data_type} dims: {dims} {extra}'
    return f"max_batch_size: 8 input {{ {tensor} }} {OUTPUT}"


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }} '


@pytest.fixture
def load(tmp_path):
    def load(graph, config="", **options):
        files = {"1/model.onnx": onnx_model(graph)}
        return Instance(write_model(tmp_path / "m", config, files), **options)

    return load


@pytest.fixture
def refusal(load):
    def refusal(*arguments, **options):
        with pytest.raises(ConfigError) as raised:
            load(*arguments, **options)
        return raised.value

    return refusal


def test_a_model_with_a_variable_first_axis_batches_four_rows_by_default(load):
    spec = load(NEGATE).spec
    assert (spec.max_batch_size, spec.batching.preferred_rows) == (4, (4,))
    assert spec.inputs == (TensorSpec("pixels", "FP32", (3,)),)
    assert spec.outputs == (TensorSpec("y", "FP32", (3,)),)


@pytest.mark.parametrize(
    ("config", "default", "max_batch_size", "batches", "dims"),
    [
        ("", "16", 16, True, (3,)),
        ("", "1", 1, False, (3,)),
        ("", "0", 0, False, (-1, 3)),
        ("max_batch_size: 32", "16", 32, True, (3,)),
        (OUTPUT, "16", 16, True, (3,)),
        (OUTPUT.replace("[3]", "[-1, 3]"), "16", 0, False, (-1, 3)),
        (negate_config(), "16", 8, False, (3,)),
    ],
)
def test_batching_is_completed_only_where_the_config_leaves_it_open(
    load, config, default, max_batch_size, batches, dims
):
    spec = load(NEGATE, config, settings={"default-max-batch-size": default}).spec
    assert (spec.max_batch_size, bool(spec.batching)) == (max_batch_size, batches)
    assert spec.inputs[0].dims == dims


def test_a_model_with_a_fixed_first_axis_does_not_batch(load):
    spec = load(FIXED).spec
    assert (spec.max_batch_size, spec.batching, spec.inputs[0].dims) == (0, None, (2, 3))


def test_one_value_a_row_is_completed_with_a_reshape(load):
    spec = load("g (int64[N] x) => (int64[N] y) { y = Neg(x) }").spec
    assert spec.inputs == (TensorSpec("x", "INT64", (1,), reshape=()),)


def test_an_entry_with_only_a_name_is_filled_in(load):
    spec = load(NEGATE, 'input { name: "pixels" }').spec
    assert spec.inputs == (TensorSpec("pixels", "FP32", (3,)),)


def test_a_sequence_is_left_out_of_a_model_that_batches_with_a_warning(load, caplog):
    graph = """g (float[N] x) => (float[N] y, seq(float[N]) parts)
        { y = Neg(x) parts = SequenceConstruct(x) }"""
    assert [tensor.name for tensor in load(graph, "max_batch_size: 4").spec.outputs] == ["y"]
    assert "'parts' is not served: it is a sequence, which needs max_batch_size: 0" in caplog.text


def test_an_input_that_is_not_a_tensor_is_refused(refusal):
    error = refusal("g (seq(float[N]) parts) => (int64 n) { n = SequenceLength(parts) }")
    assert "'parts' is a seq(tensor(float))" in error.message


def test_any_size_is_narrowed_where_the_model_is_fixed(load):
    assert load(NEGATE, negate_config("[-1]")).spec.inputs[0].dims == (3,)


def test_without_auto_completion_any_size_on_a_fixed_axis_names_the_axis(refusal):
    error = refusal(NEGATE, negate_config("[-1]"), auto_complete=False)
    assert error.message == "input 'pixels' has -1 on axis 0 of dims, but the model fixes it at 3"
    assert (error.field, error.hint) == (("input", 0, "dims"), "write dims: [3]")


@pytest.mark.parametrize(
    ("config", "field", "message", "hint"),
    [
        (negate_config(name="pixel"), "name", "is not in the model", "did you mean 'pixels'?"),
        (negate_config(name="PIXELS"), "name", "is not in the model", "did you mean 'pixels'?"),
        (negate_config(name="q"), "name", "is not in the model", "inputs: 'pixels'"),
        (negate_config(data_type="TYPE_FP16"), "data_type", "TYPE_FP16", "data_type: TYPE_FP32"),
        (negate_config("[4]"), "dims", "4 on axis 0 of dims", "write dims: [3]"),
        (negate_config("[-1, 3]"), "dims", "repeats the batch dimension as axis 0", "dims: [3],"),
        (negate_config("[8, 3]"), "dims", "repeats the batch dimension as axis 0", "dims: [3],"),
        (negate_config("[1, 1, 3]"), "dims", "the model has [3] after the batch", "dims: [3]"),
        (negate_config("[4]", extra="reshape { shape: [4] }"), "reshape", "axis 0", "shape: [3]"),
        (negate_config(extra="optional: true"), "optional", "always needs it", "remove"),
    ],
)
def test_an_input_that_the_model_contradicts_names_field_and_hint(
    refusal, config, field, message, hint
):
    error = refusal(NEGATE, config)
    assert error.field == ("input", 0, field)
    assert message in error.message
    assert hint in error.hint


def test_outputs_are_checked_too(refusal):
    error = refusal(NEGATE, OUTPUT.replace("[3]", "[5]"))
    assert (error.field, error.hint) == (("output", 0, "dims"), "write dims: [3]")


def test_dims_without_their_batch_dimension_suggest_max_batch_size(refusal):
    error = refusal(NEGATE, negate_config().replace("max_batch_size: 8", ""))
    assert error.hint == "set max_batch_size above 0, or write dims: [-1, 3]"


@pytest.mark.parametrize("config", ["max_batch_size: 8", negate_config()])
def test_a_model_that_cannot_batch_names_the_fixed_axis(refusal, config):
    error = refusal(FIXED, config)
    assert error.field == ("max_batch_size",)
    assert "input 'pixels': its shape is [2, 3], so axis 0 is fixed at 2" in error.message


def test_a_model_fixed_at_one_row_may_have_a_batch_size_of_one(load):
    model = load(FIXED.replace("[2, 3]", "[1, 3]"), "max_batch_size: 1")
    assert model.infer(pixels=np.ones((1, 3), np.float32))["y"].tolist() == [[-1, -1, -1]]


def test_a_missing_input_comes_with_the_text_to_add(refusal):
    graph = "g (float[N, 3] pixels, float[N, 3] b) => (float[N, 3] y) { y = Add(pixels, b) }"
    error = refusal(graph, negate_config())
    assert error.hint == 'add input { name: "b" data_type: TYPE_FP32 dims: [3] }'


@pytest.mark.parametrize(
    ("config", "path"),
    [('default_model_filename: "net.onnx"', "1/net.onnx"), ("", "1/model.onnx/model.onnx")],
)
def test_the_model_file_is_found_with_its_external_weights(tmp_path, config, path):
    model = onnx_model("g (float[N, 300] x) => (float[N, 300] y) { y = Add(x, w) }")
    weights = np.arange(300, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    directory = write_model(tmp_path / "m", f'backend: "onnxruntime" {config}', {path: b""})
    onnx.save(model, directory / path, save_as_external_data=True, location="weights")
    assert (directory / path).with_name("weights").stat().st_size == weights.nbytes
    outputs = Instance(directory).infer(x=np.ones((1, 300), np.float32))
    assert outputs["y"].tolist() == [(weights + 1).tolist()]


def test_a_damaged_file_is_named_without_the_path_to_it(tmp_path):
    with pytest.raises(ShoalError) as raised:
        Instance(write_model(tmp_path / "m", "", {"1/model.onnx": b"junk"}))
    assert raised.value.message == "ONNX Runtime cannot load 1/model.onnx: Protobuf parsing failed."


def test_a_missing_onnxruntime_says_which_extra_to_install(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ShoalError, match=r"shoal\[cpu\]"):
        load(NEGATE)


def test_telemetry_is_turned_off(load, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ShoalError):
        load(NEGATE)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize(
    ("own", "settings", "threads"),
    [
        ("0", {}, 6),
        ("2", {}, 2),
        ("0", {"intra_op_thread_count": "3"}, 3),
        ("2", {"intra_op_thread_count": "3"}, 2),
        ("2", {"intra_op_thread_count": "3", "enable-global-threadpool": "1"}, 3),
    ],
)
def test_threads_are_the_instances_cores_unless_configured(tmp_path, own, settings, threads):
    context = Context("m", 1, tmp_path, InstanceSpec("m_0"), 6, settings)
    config = {"parameters": {"intra_op_thread_count": {"string_value": own}}}
    assert read_options(context, config).intra_op_threads == threads


def test_parameters_reach_onnx_runtime(load):
    config = "optimization { graph { level: 2 } }" + "".join(
        parameter(key, value)
        for key, value in {
            "intra_op_thread_count": 2,
            "inter_op_thread_count": 3,
            "execution_mode": 1,
            "enable_mem_pattern": "false",
            "memory.enable_memory_arena_shrinkage": "cpu:0;gpu:0",
        }.items()
    )
    model = load(NEGATE, config)
    options = model.backend._session.native.get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (2, 3)
    assert options.execution_mode.name == "ORT_PARALLEL"
    assert options.graph_optimization_level.name == "ORT_DISABLE_ALL"
    assert (options.enable_mem_pattern, options.enable_cpu_mem_arena) == (False, True)
    assert options.get_session_config_entry("session.intra_op.spin_duration_us") == "100"
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"
    assert model.infer(pixels=np.ones((1, 3), np.float32))["y"].tolist() == [[-1, -1, -1]]


@pytest.mark.parametrize("value", ["0", "1"])
def test_a_models_own_choice_about_spinning_stands(load, value):
    key = "session.intra_op.allow_spinning"
    model = load(NEGATE, f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
    options = model.backend._session.native.get_session_options()
    assert options.get_session_config_entry(key) == value
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("session.intra_op.spin_duration_us")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("intra_op_thread_count", "many"),
        ("inter_op_thread_count", "1.5"),
        ("intra_op_thread_count", "1000000"),
        ("execution_mode", "2"),
        ("enable_mem_arena", "maybe"),
        ("memory.enable_memory_arena_shrinkage", "1"),
    ],
)
def test_a_bad_parameter_value_points_at_the_parameter(refusal, key, value):
    error = refusal(NEGATE, parameter(key, value))
    assert error.field == ("parameters", key, "string_value")
    assert repr(value) in error.message


def test_an_unknown_graph_level_gets_a_warning(load, caplog):
    load(NEGATE, "optimization { graph { level: 99 } }")
    assert "level 99 is read as 0 (all optimisations)" in caplog.text


def test_a_bad_backend_setting_names_the_flag(load):
    with pytest.raises(ShoalError, match="--backend-config: default-max-batch-size cannot be 'x'"):
        load(NEGATE, settings={"default-max-batch-size": "x"})


def test_only_an_unknown_parameter_gets_a_warning(load, caplog):
    load(NEGATE, parameter("threads", 2) + parameter("shoal.retry", "false"))
    reason = "the backend 'onnxruntime' has no use for it"
    assert caplog.messages == [f"parameter 'threads' is ignored: {reason}"]


def test_an_operator_library_is_opened_by_a_load_but_not_by_check(refusal, tmp_path):
    error = refusal(NEGATE, negate_config() + 'model_operations { op_library_filename: "no.so" }')
    assert error.field == ("model_operations", "op_library_filename", 0)
    assert "no.so" in error.message
    assert run_command(["check", str(tmp_path / "m")]) == 0
