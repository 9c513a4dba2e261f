import json

import pytest

from shoal.config.scheduling import Batching, ControlKind, ControlSpec, Sequences, StateSpec
from shoal.config.sections.spec import build_spec
from tests.support.configs import config_of, fault_of, spec_of

SECOND = 10**9
FLAG = "int32_false_true: [0, 1]"
ZEROS = 'name: "z" data_type: TYPE_FP32 zero_data: true'
CONTROL = ("control_input", 0, "control", 0)
INITIAL = ("state", 0, "initial_state", 0)


def model(section, max_batch_size=4):
    return f"max_batch_size: {max_batch_size} sequence_batching {{ {section} }} "


def control(name, kind, fields=FLAG):
    block = f"control {{ kind: CONTROL_SEQUENCE_{kind} {fields} }}"
    return f'control_input {{ name: "{name}" {block} }} '


def state(initial=None, names=("in", "out"), fields="data_type: TYPE_FP32 dims: [-1, 2]"):
    block = "" if initial is None else f"initial_state {{ {initial} }}"
    return f'state {{ input_name: "{names[0]}" output_name: "{names[1]}" {fields} {block} }} '


@pytest.mark.parametrize(
    ("max_batch_size", "section", "sequences", "batching"),
    [
        (0, "", Sequences(True, 1, SECOND), Batching((1,))),
        (4, "max_sequence_idle_microseconds: 7", Sequences(True, 4, 7000), Batching((1,))),
        (
            4,
            f"max_sequence_idle_microseconds: {2**64 - 1}",
            Sequences(True, 4, 10**18),
            Batching((1,)),
        ),
        (
            4,
            "direct { max_queue_delay_microseconds: 5 }",
            Sequences(True, 4, SECOND),
            Batching((1,)),
        ),
        (0, "oldest {}", Sequences(False, 1, SECOND), Batching((1,))),
        (4, "oldest { max_candidate_sequences: -1 }", Sequences(False, 4, SECOND), Batching((4,))),
        (
            4,
            """oldest { max_candidate_sequences: 9 preferred_batch_size: [4, 2]
                        max_queue_delay_microseconds: 5 preserve_ordering: true }""",
            Sequences(False, 9, SECOND),
            Batching((2, 4), 5000, preserve_ordering=True),
        ),
        (4, "iterative_sequence: true", None, Batching((4,))),
        (4, "iterative_sequence: true oldest { preferred_batch_size: 2 }", None, Batching((2,))),
        (
            4,
            "iterative_sequence: true oldest { max_candidate_sequences: 2 }",
            Sequences(False, 2, SECOND),
            Batching((4,)),
        ),
    ],
)
def test_strategies(max_batch_size, section, sequences, batching):
    spec = spec_of(model(section, max_batch_size))
    assert (spec.sequences, spec.batching) == (sequences, batching)
    assert spec.iterative == ("iterative" in section)


@pytest.mark.parametrize("section", [control("S", "START"), state()])
def test_an_iterative_model_with_a_control_or_a_state_has_slots(section):
    spec = spec_of(model(f"iterative_sequence: true {section}"))
    assert (spec.iterative, spec.sequences.slots, spec.batching) == (True, 4, Batching((1,)))


@pytest.mark.parametrize(
    ("slots", "share", "rows"),
    [(10, 0.3, 3), (10, 0.31, 4), (10, 0.7, 7), (25, 0.28, 7), (4, 1, 4), (4, 1e-9, 1), (0, 1, 1)],
)
def test_a_direct_batch_is_due_when_enough_slots_are_ready(slots, share, rows):
    direct = f"direct {{ minimum_slot_utilization: {share} max_queue_delay_microseconds: 5 }}"
    spec = spec_of(model(direct, slots))
    assert spec.batching == Batching((rows,), 5000)
    shown = json.loads(spec.config_json)["sequence_batching"]["direct"]
    assert shown["minimum_slot_utilization"] == share


def test_controls_take_their_datatype_from_their_values():
    section = (
        control("S", "START")
        + control("E", "END", "fp32_false_true: [-1, 0.5]")
        + control("R", "READY", "bool_false_true: [false, true]")
        + control("I", "CORRID", "data_type: TYPE_STRING")
        + 'control_input { name: "unused" }'
    )
    assert spec_of(model(section)).sequences.controls == (
        ControlSpec("S", ControlKind.START, "INT32", (0, 1)),
        ControlSpec("E", ControlKind.END, "FP32", (-1.0, 0.5)),
        ControlSpec("R", ControlKind.READY, "BOOL", (False, True)),
        ControlSpec("I", ControlKind.ID, "BYTES"),
    )


@pytest.mark.parametrize(
    ("initial", "dims", "file"),
    [
        (None, (1, 2), ""),
        (f"{ZEROS} dims: [0, 2]", (0, 2), ""),
        ('name: "f" data_type: TYPE_FP32 dims: [3, 2] data_file: "raw"', (3, 2), "raw"),
    ],
)
def test_a_state_starts_from_a_fixed_shape(initial, dims, file):
    output = 'output { name: "out" data_type: TYPE_FP32 dims: [-1, 2] }'
    spec = spec_of(model(state(initial)) + output)
    assert spec.sequences.states == (StateSpec("in", "out", "FP32", (-1, 2), dims, file),)


def test_clients_need_not_send_an_input_that_the_server_supplies():
    inputs = " ".join(
        f'input {{ name: "{n}" data_type: TYPE_INT32 dims: 1 }}' for n in ("S", "in", "x")
    )
    spec = spec_of(model(control("S", "START") + state()) + inputs)
    assert [tensor.optional for tensor in spec.inputs] == [True, True, False]


def test_a_warm_up_sample_may_give_controls_and_states():
    data = "value { data_type: TYPE_FP32 dims: [1, 2] zero_data: true }"
    inputs = " ".join(f'inputs {{ key: "{name}" {data} }}' for name in ("S", "in", "other"))
    text = model(control("S", "START") + state()) + f"model_warmup {{ batch_size: 1 {inputs} }}"
    assert [each.name for each in spec_of(text).warmups[0].inputs] == ["S", "in"]


def test_blocks_that_a_models_code_adds_get_the_defaults_of_written_ones():
    written = spec_of(model("direct {}" + control("S", "START") + state(f"{ZEROS} dims: [1, 2]")))
    initial = {"name": "z", "data_type": "TYPE_FP32", "dims": [1, 2], "zero_data": True}
    kept = {"input_name": "in", "output_name": "out", "data_type": "TYPE_FP32", "dims": [-1, 2]}
    section = {
        "direct": {},
        "control_input": [{"name": "S", "control": [{"int32_false_true": [0, 1]}]}],
        "state": [kept | {"initial_state": [initial]}],
    }
    added = build_spec(config_of("max_batch_size: 4") | {"sequence_batching": section}, {})
    assert json.loads(added.config_json) == json.loads(written.config_json)
    assert added.sequences == written.sequences


def test_no_strategy_is_shown_where_none_is_written():
    shown = json.loads(spec_of(model("")).config_json)["sequence_batching"]
    assert not {"direct", "oldest"} & shown.keys()


@pytest.mark.parametrize(
    ("section", "field", "message"),
    [
        *(
            (
                f"direct {{ minimum_slot_utilization: {share} }}",
                ("direct", "minimum_slot_utilization"),
                f"is {share}",
            )
            for share in ("-0.5", "1.5", "nan")
        ),
        ("oldest { preferred_batch_size: 5 }", ("oldest", "preferred_batch_size", 0), "is over"),
        (control("", "START"), ("control_input", 0), "has no name"),
        (control("S", "START", ""), CONTROL, "exactly one of"),
        (
            control("S", "END", f"{FLAG} fp32_false_true: [0, 1]"),
            (*CONTROL, "fp32_false_true"),
            "exactly one of",
        ),
        (control("S", "READY", "bool_false_true: true"), (*CONTROL, "bool_false_true"), "has 1"),
        (control("I", "CORRID"), (*CONTROL, "int32_false_true"), "neither false nor true"),
        (control("I", "CORRID", "data_type: TYPE_FP32"), (*CONTROL, "data_type"), "can hold"),
        (
            'control_input { name: "S" control {} control {} }',
            ("control_input", 0, "control", 1),
            "more than one",
        ),
        (
            control("A", "END") + control("B", "END"),
            ("control_input", 1, "control", 0, "kind"),
            "are both",
        ),
        (control("A", "START") + control("A", "END"), ("control_input", 1, "name"), "input 'A'"),
        (control("in", "START") + state(), ("state", 0, "input_name"), "input 'in'"),
        (state() + state(names=("in", "b")), ("state", 1, "input_name"), "input 'in'"),
        (state() + state(names=("b", "out")), ("state", 1, "output_name"), "output 'out'"),
        (state(names=("", "out")), ("state", 0), "no input_name"),
        (state(names=("in", "")), ("state", 0), "no output_name"),
        (state(fields="dims: 1"), ("state", 0, "data_type"), "no data_type"),
        (state(fields="data_type: TYPE_FP32 dims: -2"), ("state", 0, "dims", 0), "of -2"),
        (state("} initial_state {"), ("state", 0, "initial_state", 1), "more than one"),
        (state("data_type: TYPE_INT8"), (*INITIAL, "data_type"), "the state's data_type"),
        (state("data_type: TYPE_FP32"), INITIAL, "has no name"),
        (state(f"{ZEROS} dims: [-1, 2]"), (*INITIAL, "dims"), "variable dimension"),
        (state(f"{ZEROS} dims: [1, 3]"), (*INITIAL, "dims"), "[1, 3], and the state [-1, 2]"),
        (state(f"{ZEROS} dims: [2]"), (*INITIAL, "dims"), "[2], and the state [-1, 2]"),
        (state('name: "z" data_type: TYPE_FP32 dims: [1, 2]'), INITIAL, "has no data"),
    ],
)
def test_a_fault_names_its_field(section, field, message):
    fault = fault_of(model(section))
    assert fault.field == ("sequence_batching", *field)
    assert message in fault.message
