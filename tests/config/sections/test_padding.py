import math

import msgspec
import pytest

from shoal.config.model import ModelSpec
from shoal.config.scheduling import Padding
from shoal.config.sections.spec import check_written
from shoal.errors import ConfigError
from tests.support.configs import config_of, fault_of, parameter, spec_of

TENSORS = """
    input { name: "Ids" data_type: TYPE_INT64 dims: [-1] }
    input { name: "mask" data_type: TYPE_BOOL dims: [-1] }
    input { name: "extra" data_type: TYPE_INT8 dims: [-1] optional: true }
    input { name: "audio" data_type: TYPE_FP32 dims: [80, -1] }
    input { name: "ragged" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
    output { name: "hidden" data_type: TYPE_FP32 dims: [-1, 8] }
    output { name: "scores" data_type: TYPE_FP32 dims: [-1] }
    output { name: "pooled" data_type: TYPE_FP32 dims: [8] }
    output { name: "flat" data_type: TYPE_FP32 dims: [-1] reshape { shape: [-1, 1] } }
"""
BATCHED = "max_batch_size: 4 dynamic_batching {}"


def model(base=BATCHED, **values):
    return base + TENSORS + "".join(parameter(f"shoal.{k}", v) for k, v in values.items())


def padded_with(datatype, text):
    tensor = f'input {{ name: "x" data_type: TYPE_{datatype} dims: [-1] }}'
    return BATCHED + tensor + parameter("shoal.pad_inputs", f"x={text}")


@pytest.mark.parametrize(
    ("values", "padding"),
    [
        ({}, None),
        ({"pad_inputs": "audio=-1", "pad_axis": "2"}, Padding(2, {"audio": -1.0})),
        ({"pad_inputs": "Ids=0", "trim_outputs": "", "length_buckets": ""}, Padding(1, {"Ids": 0})),
        (
            {
                "pad_inputs": " mask = False, Ids=1,extra=0",
                "trim_outputs": "hidden, scores = Ids",
                "length_buckets": "64, 16,16",
            },
            Padding(
                1,
                {"mask": False, "Ids": 1, "extra": 0},
                {"hidden": "mask", "scores": "Ids"},
                (16, 64),
            ),
        ),
    ],
)
def test_the_parameters_make_a_padding(values, padding):
    assert spec_of(model(**values)).padding == padding


@pytest.mark.parametrize(
    ("datatype", "text", "value"),
    [
        ("BOOL", "1", True),
        ("INT8", "-128", -128),
        ("UINT64", 2**64 - 1, 2**64 - 1),
        ("FP16", "-65504", -65504.0),
        ("FP32", "-3.4028235e38", -3.4028235e38),
        ("BF16", "-inf", -math.inf),
        ("FP64", ".5", 0.5),
        ("STRING", "[PAD]=", "[PAD]="),
        ("STRING", "0", "0"),
        ("STRING", "", ""),
    ],
)
def test_a_pad_value_has_its_inputs_type_in_every_process(datatype, text, value):
    sent = msgspec.msgpack.encode(spec_of(padded_with(datatype, text)))
    got = msgspec.msgpack.decode(sent, type=ModelSpec).padding.values["x"]
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("datatype", "text"),
    [
        ("BOOL", "2"),
        ("INT8", "128"),
        ("UINT8", "-1"),
        ("INT32", "0.5"),
        ("INT64", ""),
        ("FP16", "-1e9"),
        ("BF16", "3.4e38"),
        ("FP32", "1e39"),
        ("FP64", "1e999"),
        ("FP32", "nan"),
    ],
)
def test_a_pad_value_must_fit_its_input(datatype, text):
    assert f"cannot be padded with {text!r}" in fault_of(padded_with(datatype, text)).message


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *(("pad_inputs", text) for text in ("", "Ids", "=0", "Ids=0,", "Ids=0,Ids=1")),
        *(("pad_axis", text) for text in ("0", "-1", "last")),
        *(("trim_outputs", text) for text in ("hidden=", "hidden,hidden", ",")),
        *(("length_buckets", text) for text in ("0,8", "8 16", "1.5")),
    ],
)
def test_bad_syntax_is_found_before_the_model_completes_its_configuration(key, text):
    with pytest.raises(ConfigError, match="cannot be") as caught:
        check_written(config_of(model("", **{"pad_inputs": "Ids=0", key: text})))
    assert caught.value.field == ("parameters", f"shoal.{key}", "string_value")


def test_the_model_may_yet_supply_what_padding_needs():
    check_written(config_of(parameter("shoal.pad_inputs", "Ids=0")))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pad_axis": "1"}, "needs shoal.pad_inputs"),
        ({"trim_outputs": "hidden"}, "needs shoal.pad_inputs"),
        ({"length_buckets": "8"}, "needs shoal.pad_inputs"),
        ({"pad_inputs": "ids=0"}, "no input 'ids'"),
        ({"pad_inputs": "audio=0"}, "[-1, 80, -1], which does not vary on axis 1"),
        ({"pad_axis": "2", "pad_inputs": "Ids=0"}, "does not vary on axis 2"),
        ({"pad_inputs": "ragged=0"}, "has 'allow_ragged_batch'"),
        ({"pad_inputs": "extra=0,Ids=0"}, "is optional"),
        ({"pad_inputs": "Ids=0", "trim_outputs": "other"}, "no output 'other'"),
        ({"pad_inputs": "Ids=0", "trim_outputs": "pooled"}, "does not vary on axis 1"),
        ({"pad_inputs": "Ids=0", "trim_outputs": "flat"}, "has 'reshape'"),
        ({"pad_inputs": "Ids=0", "trim_outputs": "hidden=mask"}, "is not a padded input"),
        ({"pad_inputs": "Ids=0,extra=0", "trim_outputs": "hidden=extra"}, "is optional"),
    ],
)
def test_a_tensor_that_cannot_be_padded_or_trimmed_is_named(values, message):
    fault = fault_of(model(**values))
    assert fault.field[:2] == ("parameters", f"shoal.{list(values)[-1]}")
    assert message in fault.message


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("dynamic_batching {}", "without a batch dimension"),
        ("max_batch_size: 4", "without dynamic batching"),
        ("max_batch_size: 4 sequence_batching { iterative_sequence: true }", "sequence_batching"),
        (BATCHED + "model_transaction_policy { decoupled: true }", "decoupled"),
        (BATCHED + 'batch_output { target_name: "scores" source_input: "Ids" }', "batch_output"),
    ],
)
def test_some_models_cannot_pad(base, message):
    assert message in fault_of(model(base, pad_inputs="Ids=0")).message
