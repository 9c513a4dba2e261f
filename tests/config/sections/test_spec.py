import json
import subprocess
import sys

import msgspec
import pytest

from shoal.config.model import ModelSource, TensorSpec, Warmup, WarmupInput
from shoal.config.pbtxt.parse import parse_json
from shoal.config.scheduling import Batching, QueuePolicy
from shoal.config.sections.spec import build_spec, refresh_spec
from shoal.errors import ConfigError
from tests.support.configs import config_of, fault_of, parameter, spec_of

INPUT = 'input { name: "x" data_type: TYPE_FP32 dims: [-1, 2] }'


def tensor(fields):
    return f'input {{ name: "x" data_type: TYPE_FP32 {fields} }}'


def sample(data, rows=1):
    inputs = f'inputs {{ key: "x" value {{ {data} }} }}'
    return f'{INPUT} model_warmup {{ name: "w" batch_size: {rows} {inputs} }}'


def test_tensors_carry_their_wire_type_reshape_and_labels():
    config = config_of("""
        max_batch_size: 4
        input { name: "x" data_type: TYPE_STRING dims: [-1]
                optional: true allow_ragged_batch: true }
        output { name: "y" data_type: TYPE_FP16 dims: [1] reshape {} }
    """)
    spec = build_spec(config, {"y": ("cat",), "x": ("not for inputs",)})
    assert (spec.name, spec.platform, spec.max_batch_size) == ("m", "python", 4)
    assert spec.inputs == (TensorSpec("x", "BYTES", (-1,), optional=True, ragged=True),)
    assert spec.outputs == (TensorSpec("y", "FP16", (1,), reshape=(), labels=("cat",)),)
    assert spec.batching is None


def test_what_a_backend_adds_gets_the_defaults_that_protobuf_prints():
    completed = config_of("") | {
        "max_batch_size": 4,
        "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [1], "reshape": {}}],
        "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": [1]}],
        "dynamic_batching": {"default_queue_policy": {}},
        "model_transaction_policy": {"decoupled": True},
        "model_warmup": [{}],
    }
    before = json.dumps(completed)
    spec = build_spec(completed, {})
    assert json.loads(spec.config_json) == parse_json(spec.config_json)
    assert json.loads(spec.config_json)["dynamic_batching"]["preferred_batch_size"] == [4]
    assert spec.batching == Batching((4,))
    assert spec.decoupled
    assert json.dumps(completed) == before


@pytest.mark.parametrize(
    ("max_batch_size", "section", "batching"),
    [
        (8, "preferred_batch_size: [8, 2, 2]", Batching((2, 8))),
        (8, "max_queue_delay_microseconds: 7", Batching((8,), max_delay_ns=7000)),
        (8, f"max_queue_delay_microseconds: {2**64 - 1}", Batching((8,), max_delay_ns=10**18)),
        (
            8,
            "default_queue_policy { default_timeout_microseconds: 5 allow_timeout_override: true }",
            Batching((8,), policy=QueuePolicy(timeout_ns=5000, allow_timeout_override=True)),
        ),
        (
            8,
            "default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 5 }",
            Batching((8,), policy=QueuePolicy(timeout_ns=5000, delays=True)),
        ),
        (
            0,
            "max_queue_delay_microseconds: 7 default_queue_policy { max_queue_size: 3 }",
            Batching((1,), policy=QueuePolicy(3)),
        ),
    ],
)
def test_dynamic_batching(max_batch_size, section, batching):
    spec = spec_of(f"max_batch_size: {max_batch_size} dynamic_batching {{ {section} }}")
    assert spec.batching == batching


def test_a_reshape_may_regroup_the_sizes_around_a_variable_one():
    spec = spec_of(tensor("dims: [2, 4, -1, 6] reshape { shape: [8, -1, 1, 6] }"))
    assert spec.inputs[0].reshape == (8, -1, 1, 6)


def test_a_tensor_that_is_merely_repeated_counts_once():
    assert len(spec_of(INPUT + INPUT).inputs) == 1


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("zero_data: true", {}),
        ("random_data: true", {"random": True}),
        ('input_data_file: "raw"', {"data_file": "raw"}),
    ],
)
def test_warm_up_samples(data, expected):
    text = sample(f"data_type: TYPE_FP32 dims: [5, 2] {data}", rows=3)
    spec = spec_of(f'max_batch_size: 4 {text} model_warmup {{ name: "has no rows" }}')
    assert spec.warmups == (Warmup("w", 3, 1, (WarmupInput("x", "FP32", (5, 2), **expected),)),)


X = ("input", 0)
WARM_X = ("model_warmup", 0, "inputs", "x")


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ("max_batch_size: -1", ("max_batch_size",), "is -1"),
        ("output { dims: [1] }", ("output", 0), "has no name"),
        ('input { name: "x" dims: [1] }', (*X, "data_type"), "has no data_type"),
        (tensor(""), (*X, "dims"), "has no dims"),
        (tensor("dims: [3, 0]"), (*X, "dims", 1), "a dimension of 0"),
        (tensor("dims: [-2]"), (*X, "dims", 0), "a dimension of -2"),
        (tensor(f"dims: [{2**32}, {2**32}]"), (*X, "dims"), "64 bits"),
        (tensor("dims: [1]") + tensor("dims: [2]"), ("input", 1, "name"), "declared twice"),
        (tensor("dims: [1, 3, 8, 8] format: FORMAT_NCHW"), (*X, "format"), "needs 3"),
        (tensor("dims: [4] reshape { shape: [5] }"), (*X, "reshape"), "from [4] to [5]"),
        (tensor("dims: [4] reshape { shape: [-1] }"), (*X, "reshape"), "from [4] to [-1]"),
        (tensor("dims: [2, -1] reshape { shape: [-1, 2] }"), (*X, "reshape"), "cannot be reshaped"),
        (tensor("dims: [4] reshape { shape: [0] }"), (*X, "reshape", "shape", 0), "dimension of 0"),
        (tensor("dims: [1] reshape {}"), (*X, "reshape"), "reshaped to a scalar"),
        (
            "max_batch_size: 4 dynamic_batching { preferred_batch_size: [4, 9] }",
            ("dynamic_batching", "preferred_batch_size", 1),
            "9 is over max_batch_size, which is 4",
        ),
        (
            "dynamic_batching { preferred_batch_size: [0] }",
            ("dynamic_batching", "preferred_batch_size", 0),
            "is 0",
        ),
        (INPUT + "model_warmup { batch_size: 1 }", ("model_warmup", 0), "lacks the input 'x'"),
        (sample("", rows=2), ("model_warmup", 0, "batch_size"), "2 rows, over the limit of 1"),
        (sample("zero_data: true"), WARM_X, "has no data_type"),
        (sample("data_type: TYPE_FP32 dims: [1, 2]"), WARM_X, "has no data"),
        (
            sample("data_type: TYPE_INT8 dims: [1, 2] zero_data: true"),
            (*WARM_X, "data_type"),
            "is TYPE_INT8, and the model takes TYPE_FP32",
        ),
        (
            sample("data_type: TYPE_FP32 dims: [-1, 2] zero_data: true"),
            (*WARM_X, "dims"),
            "variable dimension",
        ),
        (
            sample("data_type: TYPE_FP32 dims: [1, 3] zero_data: true"),
            (*WARM_X, "dims"),
            "has dims [1, 3], and the model takes [-1, 2]",
        ),
    ],
)
def test_a_fault_names_its_field(text, field, message):
    with pytest.raises(ConfigError) as caught:
        spec_of(text)
    assert caught.value.field == field
    assert message in caught.value.message


def test_a_datatype_from_a_backend_is_checked_too():
    config = config_of("") | {"input": [{"name": "x", "data_type": "FP32", "dims": [1]}]}
    with pytest.raises(ConfigError, match="unknown data_type 'FP32'") as caught:
        build_spec(config, {})
    assert caught.value.hint == "did you mean 'TYPE_FP32'?"


def test_a_refresh_takes_only_what_changes_without_a_restart():
    spec = spec_of(INPUT + 'parameters [{ key: "mine" }, { key: "shoal.retry" }]')
    newer = config_of(
        'instance_group { count: 3 } version_policy { all {} } parameters { key: "shoal.reload" }'
    )
    refreshed = refresh_spec(spec, ModelSource("m", "", "python", newer, {}, ()))

    empty = {"string_value": ""}
    assert json.loads(refreshed.config_json) == json.loads(spec.config_json) | {
        "instance_group": newer["instance_group"],
        "version_policy": {"all": {}},
        "parameters": {"mine": empty, "shoal.reload": empty},
    }
    assert msgspec.structs.replace(refreshed, config_json=spec.config_json) == spec


def test_what_workers_import_loads_neither_protobuf_nor_numpy():
    code = (
        "import sys, shoal.config.sections.spec, shoal.config.pbtxt.diagnostics;"
        "print([m for m in ('google.protobuf', 'tritonclient', 'numpy') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "[]\n"


SPLIT = parameter("shoal.split_oversized", "true")
CACHE = "response_cache { enable: true }"
DECOUPLED = "model_transaction_policy { decoupled: true }"


@pytest.mark.parametrize(
    ("text", "cached"),
    [
        ("", False),
        ("response_cache {}", False),
        (CACHE, True),
        (CACHE + DECOUPLED, False),
        (CACHE + "sequence_batching {}", False),
        (CACHE + "sequence_batching { iterative_sequence: true }", False),
    ],
)
def test_only_a_model_whose_one_response_depends_on_its_request_alone_is_cached(text, cached):
    assert spec_of(text).cached is cached


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPLIT, "without a batch dimension"),
        (f"max_batch_size: 2 {DECOUPLED} {SPLIT}", "decoupled"),
        (f"max_batch_size: 2 sequence_batching {{}} {SPLIT}", "sequence_batching"),
        (parameter("shoal.split_oversized", "yes"), "cannot be 'yes'"),
    ],
)
def test_some_models_cannot_split_requests(text, message):
    fault = fault_of(text)
    assert fault.field[:2] == ("parameters", "shoal.split_oversized")
    assert message in fault.message


def test_a_refresh_keeps_the_parameters_that_are_part_of_the_spec():
    spec = spec_of(f"max_batch_size: 2 {SPLIT}")
    newer = config_of(parameter("shoal.latency_target_ms", "5"))
    refreshed = refresh_spec(spec, ModelSource("m", "", "python", newer, {}, ()))
    shown = json.loads(refreshed.config_json)["parameters"]
    assert refreshed.splits_oversized
    assert shown.keys() == {"shoal.split_oversized", "shoal.latency_target_ms"}
