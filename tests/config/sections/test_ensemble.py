import json

import pytest
from msgspec.structs import replace

from shoal.config.model import ENSEMBLE, ModelSpec, StepSpec, TensorSpec
from shoal.config.scheduling import Batching, Sequences
from shoal.config.sections import steps
from shoal.config.sections.ensemble import (
    as_decoupled,
    check_links,
    check_step,
    missing_version,
    unknown_model,
)
from shoal.config.sections.spec import build_spec
from shoal.errors import ConfigError
from tests.config.repositories import ReadableRepository
from tests.support.backends import write_model
from tests.support.configs import parameter

PIPELINE = """platform: "ensemble" max_batch_size: 8
input { name: "text" data_type: TYPE_FP32 dims: [4] }
output { name: "label" data_type: TYPE_FP32 dims: [4] }
ensemble_scheduling { max_inflight_requests: 3
step { model_name: "first" model_version: -1
  input_map { key: "IN" value: "text" }
  output_map { key: "OUT" value: "tokens" } }
step { model_name: "second" model_version: 2
  input_map { key: "IN" value: "tokens" }
  output_map { key: "OUT" value: "label" } } }
"""


@pytest.fixture
def read(tmp_path):
    def read(config, **files):
        write_model(tmp_path / "e", config, files)
        return ReadableRepository([str(tmp_path)]).read("e")

    return read


@pytest.fixture
def spec(read):
    return build_spec(read(PIPELINE).config, {})


def model(name, takes=(4,), gives=(4,), rows=8, datatype="FP32"):
    inputs, outputs = (TensorSpec("IN", datatype, takes),), (TensorSpec("OUT", "FP32", gives),)
    return ModelSpec(name, "python", rows, inputs, outputs)


def fault(check, *arguments):
    with pytest.raises(ConfigError) as caught:
        check(*arguments)
    return caught.value


def test_an_ensemble_needs_no_version_folder_and_has_no_instances(read):
    source = read(PIPELINE)
    assert (source.backend, source.instances, source.warnings) == (ENSEMBLE, (), ())
    assert (source.uses, list(source.fingerprints)) == (("first", "second"), [1])
    assert list(read(PIPELINE, **{"3/.keep": ""}).fingerprints) == [3]


def test_the_spec_has_the_steps(spec):
    assert (spec.platform, spec.max_inflight_requests, spec.batching) == ("ensemble", 3, None)
    assert spec.steps == (
        StepSpec("first", None, {"IN": "text"}, {"OUT": "tokens"}),
        StepSpec("second", 2, {"IN": "tokens"}, {"OUT": "label"}),
    )


def test_only_its_steps_make_an_ensemble_decoupled(read):
    spec = build_spec(read(PIPELINE + "model_transaction_policy { decoupled: true }").config, {})
    for each, decoupled in ((spec, False), (as_decoupled(spec), True)):
        config = json.loads(each.config_json)
        assert each.decoupled is config["model_transaction_policy"]["decoupled"] is decoupled
        assert (config["backend"], config["instance_group"]) == ("", [])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('value: "label"', 'value: "tokens"', ":10:27: 'tokens' is produced twice, by 'first' and"),
        ('"IN" value: "tokens"', '"IN" value: "token"', ":9:25: 'second' reads 'token', which"),
        ('"IN" value: "tokens"', '"IN" value: "token"', "help: did you mean 'tokens'?"),
        ('key: "IN" value: "text"', 'key: "text" value: "IN"', "the key is the model's name"),
        ('name: "label"', 'name: "labels"', ":3:10: no step produces the output 'labels'"),
        ('value: "text"', 'value: "label"', ":6:25: the steps wait for each other in a cycle"),
        ('value: "text"', 'value: "label"', "first -> second -> first"),
        ('value: "text"', 'value: "tokens"', "cycle: first -> first"),
        ('model_name: "first"', "", ":5:6: this step names no model"),
        ('"first"', '"e"', "has itself as a step"),
        ("model_version: 2", "model_version: -2", "model_version is -2"),
        ('input_map { key: "IN" value: "text" }', "", "the step for 'first' has no input_map"),
        ("max_batch_size: 8", "instance_group {}", "cannot have 'instance_group'"),
        ("max_batch_size: 8", "dynamic_batching {}", "cannot be used with"),
        ("max_batch_size: 8", 'backend: "python"', "an ensemble has no backend"),
        ('"ensemble"', '"onnxruntime_onnx"', 'write platform: "ensemble"'),
        ("data_type: TYPE_FP32", "", "input 'text' has no data_type"),
    ],
)
def test_a_fault_that_needs_no_other_model_is_found_by_the_scan(read, old, new, expected):
    assert expected in read(PIPELINE.replace(old, new, 1)).reason


@pytest.mark.parametrize("config", ['backend: "ensemble"', "ensemble_scheduling {}"])
def test_an_ensemble_needs_steps(read, config):
    assert "config.pbtxt:1:1: the ensemble has no steps" in read(config).reason


def test_the_number_of_steps_is_bounded(read, monkeypatch):
    monkeypatch.setattr(steps, "MAX_STEPS", 1)
    assert ":8:6: an ensemble can have at most 1 steps" in read(PIPELINE).reason


def test_a_tensor_that_goes_nowhere_is_a_warning(read):
    more = 'output_map { key: "A" value: "spare" } output_map { key: "B" value: "text" } input_map'
    source = read(PIPELINE.replace("input_map", more, 1))
    assert "no step reads 'spare'" in source.warnings[0]
    assert "'text' is an input of the ensemble, so this step's 'B' is dropped" in source.warnings[1]
    assert build_spec(source.config, {}).steps[0].outputs == {"A": "spare", "OUT": "tokens"}


def test_a_misspelt_tensor_gets_a_suggestion(spec):
    renamed = replace(model("second"), outputs=(TensorSpec("OUTS", "FP32", (4,)),))
    error = fault(check_step, spec, 1, renamed)
    assert (error.message, error.hint) == ("'second' has no output 'OUT'", "did you mean 'OUTS'?")
    assert error.field == ("ensemble_scheduling", "step", 1, "output_map", "OUT")


def test_only_optional_inputs_may_go_unmapped(spec):
    first, mask = model("first"), TensorSpec("MASK", "BOOL", (4,))
    check_step(spec, 0, replace(first, inputs=(*first.inputs, replace(mask, optional=True))))
    error = fault(check_step, spec, 0, replace(first, inputs=(*first.inputs, mask)))
    assert error.message == "'first' needs the input 'MASK', which its step does not map"


def test_a_step_must_take_the_ensembles_largest_batch(spec):
    assert fault(check_step, spec, 0, model("first", rows=4)).field == ("max_batch_size",)


def test_a_producer_and_its_consumer_must_agree_on_the_datatype(spec):
    error = fault(check_links, spec, [model("first"), model("second", datatype="BYTES")])
    assert error.message == (
        "'tokens' is TYPE_FP32 as the output 'OUT' of 'first', "
        "but TYPE_STRING as the input 'IN' of 'second'"
    )


@pytest.mark.parametrize(
    ("takes", "rows", "fits"),
    [
        ((4,), 8, True),
        ((-1,), 16, True),
        ((-1, 4), 0, True),
        ((1, 4), 0, True),
        ((4,), 0, True),
        ((5,), 8, False),
        ((-1, 4), 8, False),
        ((-1, 5), 0, False),
    ],
)
def test_shapes_agree_with_or_without_the_batch_dimension(spec, takes, rows, fits):
    models = [model("first"), model("second", takes, rows=rows)]
    if fits:
        check_links(spec, models)
    else:
        assert fault(check_links, spec, models).message.startswith("'tokens' is [-1, 4] as the")


def test_steps_see_the_ensembles_input_after_its_reshape(spec):
    square = replace(spec, inputs=(replace(spec.inputs[0], reshape=(2, 2)),))
    check_step(square, 0, model("first", takes=(2, 2)))
    assert "[-1, 2, 2] as the ensemble's input" in fault(check_step, square, 0, model("a")).message


def test_an_unknown_model_or_version_says_what_there_is(spec):
    assert unknown_model(spec, 1, ["first", "seconds"]).hint == "did you mean 'seconds'?"
    message = "a step needs version 2 of 'second', which serves 1, 3"
    assert missing_version(spec, 1, [3, 1]).message == message


@pytest.mark.parametrize(
    ("strategy", "batching"),
    [
        ("", Batching((8,))),
        ("oldest { max_queue_delay_microseconds: 5 }", Batching((8,), 5000)),
        ("oldest { preferred_batch_size: [4, 2] }", Batching((2, 4))),
    ],
)
def test_iterative_sequences_batch_like_other_requests(read, strategy, batching):
    config = f"max_batch_size: 8 sequence_batching {{ iterative_sequence: true {strategy} }}"
    spec = build_spec(read(config, **{"1/model.py": ""}).config, {})
    assert (spec.iterative, spec.batching) == (True, batching)


@pytest.mark.parametrize(
    ("key", "text", "hint"),
    [
        ("shoal.idle_unload_secs", "5", "on the models of its steps"),
        ("shoal.pad_inputs", "text=0", "on its steps"),
    ],
)
def test_some_parameters_belong_on_the_steps(read, key, text, hint):
    assert hint in read(PIPELINE + parameter(key, text)).reason


def small_step(**fields):
    inputs, outputs = (TensorSpec("IN", "FP32", (4,)),), (TensorSpec("OUT", "FP32", (4,)),)
    return replace(ModelSpec("first", "python", 2, inputs, outputs), **fields)


def test_a_step_that_splits_may_take_fewer_rows_than_its_ensemble(read):
    spec = build_spec(read(PIPELINE).config, {})
    check_step(spec, 0, small_step(splits_oversized=True))
    with pytest.raises(ConfigError, match="only of 2"):
        check_step(spec, 0, small_step())


@pytest.mark.parametrize(
    "fields", [{"decoupled": True}, {"iterative": True}, {"sequences": Sequences(True, 1, 1)}]
)
def test_an_ensemble_splits_only_if_its_steps_answer_each_piece_alone(read, fields):
    spec = build_spec(read(PIPELINE + parameter("shoal.split_oversized", "on")).config, {})
    check_step(spec, 0, small_step(max_batch_size=8))
    with pytest.raises(ConfigError, match="cannot split"):
        check_step(spec, 0, small_step(max_batch_size=8, **fields))


def test_an_ensemble_is_cached_unless_a_step_streams(read):
    spec = build_spec(read(PIPELINE + "response_cache { enable: true }").config, {})
    assert (spec.cached, as_decoupled(spec).cached) == (True, False)
