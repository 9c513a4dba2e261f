import pytest

from shoal.config.scheduling import BatchInput, BatchOutput
from tests.support.configs import fault_of, spec_of

MODEL = """max_batch_size: 4
    input { name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
    output { name: "y" data_type: TYPE_FP32 dims: [-1] }"""
COUNT = 'data_type: TYPE_INT32 source_input: "x"'
IN, OUT = ("batch_input", 0), ("batch_output", 0)


@pytest.mark.parametrize(
    "kind",
    [
        "BATCH_ELEMENT_COUNT",
        "BATCH_ACCUMULATED_ELEMENT_COUNT",
        "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO",
        "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE",
        "BATCH_ITEM_SHAPE",
        "BATCH_ITEM_SHAPE_FLATTEN",
    ],
)
def test_each_target_is_a_batch_input(kind):
    spec = spec_of(f'{MODEL} batch_input {{ kind: {kind} target_name: ["a", "b"] {COUNT} }}')
    assert spec.batch_inputs == tuple(BatchInput(name, kind, "INT32", "x") for name in "ab")


def test_a_batch_output_names_the_input_that_shares_it_out():
    spec = spec_of(MODEL + 'batch_output { target_name: "y" source_input: "x" }')
    assert spec.batch_outputs == (BatchOutput("y", "x"),)


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ("batch_input { data_type: TYPE_INT32 }", (*IN, "source_input"), "0 source inputs"),
        ('batch_input { data_type: TYPE_INT64 source_input: "x" }', (*IN, "data_type"), "count"),
        (
            'batch_input { data_type: TYPE_FP32 source_input: "z" }',
            (*IN, "source_input", 0),
            "no input 'z'",
        ),
        (f'batch_input {{ {COUNT} target_name: ["a", "a"] }}', (*IN, "target_name", 1), "twice"),
        (f'batch_input {{ {COUNT} target_name: "x" }}', (*IN, "target_name", 0), "another input"),
        ('batch_output { source_input: ["x", "x"] }', (*OUT, "source_input"), "2 source inputs"),
        ('batch_output { source_input: "y" }', (*OUT, "source_input", 0), "no input 'y'"),
        (
            'batch_output { source_input: "x" target_name: "x" }',
            (*OUT, "target_name", 0),
            "no output 'x'",
        ),
        (
            'batch_output { source_input: "x" target_name: ["y", "y"] }',
            (*OUT, "target_name", 1),
            "twice",
        ),
    ],
)
def test_a_fault_names_its_field(text, field, message):
    fault = fault_of(MODEL + text)
    assert fault.field == field
    assert message in fault.message
