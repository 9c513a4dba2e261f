import codecs

import pytest

from shoal.config.model import ConfigText
from shoal.config.pbtxt import parse
from shoal.config.pbtxt.diagnostics import explain, summarize
from shoal.errors import ConfigError

TEXT = '# Modèle\nname: "café"\ninput [\n\t{ name: "x" dims: [-1, 3] }\n]\n'


def fault(marked):
    """The error for a text in which `^` marks where the caret belongs."""
    before, _, after = marked.partition("^")
    with pytest.raises(ConfigError) as caught:
        parse.parse_text(before + after)
    assert caught.value.offset == len(before)
    return caught.value


def warnings_of(text):
    parse.parse_text(text)
    return [summarize(warning, ConfigText("c", text)) for warning in parse.text_warnings(text)]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.encode("latin-1"),
        TEXT.encode().replace("è".encode(), b"\xe8"),
    ],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, data):
    (tmp_path / "config.pbtxt").write_bytes(data)
    assert parse.read_config_text(tmp_path / "config.pbtxt") == TEXT


def test_large_integers_stay_numbers_and_map_keys_become_strings():
    config = parse.parse_text(
        "dynamic_batching { max_queue_delay_microseconds: 18446744073709551615"
        " priority_queue_policy { key: 2 value { max_queue_size: 3 } } }"
    )
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 2**64 - 1
    assert config["dynamic_batching"]["priority_queue_policy"]["2"]["max_queue_size"] == 3


def test_a_minus_sign_may_stand_apart_as_in_triton():
    config = parse.parse_text('input { name: "a - 1" dims: [- 1, -  1] }')
    assert (config["input"][0]["name"], config["input"][0]["dims"]) == ("a - 1", [-1, -1])


def test_json_gives_the_same_config_as_text_in_either_spelling():
    written = parse.parse_text("max_batch_size: 2 input { data_type: TYPE_FP32 dims: [1] }")
    sent = '{"maxBatchSize": 2, "input": [{"data_type": "TYPE_FP32", "dims": ["1"]}]}'
    assert parse.parse_json(sent) == written


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{oops", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"no_such_field": 1}', 'no field named "no_such_field"'),
        ('{"max_batch_size": "many"}', "max_batch_size"),
        ('{"input": [{"data_type": 99}]}', "99 is not a value of 'data_type'"),
        ('{"name": "\\ud800"}', "surrogate"),
        (" " * 2**20 + "{}", "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_an_error(text, message):
    with pytest.raises(ConfigError, match=message):
        parse.parse_json(text)


@pytest.mark.parametrize(
    ("marked", "hint"),
    [
        ("^max_batchsize: 8", "did you mean 'max_batch_size'?"),
        ("^maxBatchSize: 8", "did you mean 'max_batch_size'?"),
        ("^inputs [{}]", "did you mean 'input'?"),
        ("input { ^shape: [1] }", "did you mean 'dims'?"),
        ("^preferred_batch_size: [4]", "belongs inside dynamic_batching { ... }"),
        ("dynamic_batching { ^max_queue_size: 4 }", "dynamic_batching { default_queue_policy {"),
        ('input { name: "x"\n^max_batch_size: 4', "belongs at the top level"),
        ("input { ^zzz: 1 }", "the fields here are name, data_type,"),
        ("input { data_type: ^FP32 }", "did you mean 'TYPE_FP32'?"),
        ("input { data_type: ^TYPE_BYTES }", "did you mean 'TYPE_STRING'?"),
        ("input { data_type: ^TYPE_FLOAT16 }", "did you mean 'TYPE_FP16'?"),
        ('input { data_type: ^"TYPE_FP32" }', "without quotes: TYPE_FP32"),
        ("instance_group { kind: ^cpu }", "did you mean 'KIND_CPU'?"),
        ("instance_group { kind: ^banana }", "one of KIND_AUTO, KIND_GPU, KIND_CPU, KIND_MODEL"),
    ],
)
def test_an_unknown_name_gets_a_suggestion(marked, hint):
    assert hint in fault(marked).hint


@pytest.mark.parametrize(
    ("marked", "message", "hint"),
    [
        ("ensemble_scheduling { step [ {}^,\n] }", "a comma ends the list 'step'", "remove it"),
        (
            'ensemble_scheduling { step { input_map { key: "a" value: "b" ^key: "c" } } }',
            "one entry of 'input_map' has a second 'key'",
            'input_map { key: "..." value: "..." }',
        ),
        (
            'ensemble_scheduling { step { input_map { ^"a": "b" } } }',
            "an entry of 'input_map' is a 'key' and a 'value'",
            'input_map { key: "a" value: "..." }',
        ),
        (
            'parameters { ^depth: { string_value: "3" } }',
            "an entry of 'parameters'",
            'parameters { key: "depth" value { string_value: "..." } }',
        ),
        ('parameters { key: "a" value: ^"b" }', "takes a block", 'value { string_value: "..." }'),
        ("instance_group [{ gpus ^{ device_ids: 0 } }]", "not a block", "gpus: ["),
        ("instance_group [{ gpus: ^{ device_ids: 0 } }]", "not a block", "gpus: ["),
        ("dynamic_batching: ^true", "takes a block", "dynamic_batching { ... }"),
        ("input { reshape: ^[1] }", "takes a block", "reshape { shape: [1] }"),
        ("input { dims ^[1] }", "expected ':' after 'dims'", "add it"),
        ("input { dims: [^None, 4] }", "not 'None'", "write -1"),
        ("input { dims: 1, ^2 }", "second value", "in brackets"),
        ("input [{}^ {}]", "expected ',' or ']'", "between the items"),
        ("input [{ ^]", "a block of 'input' is not closed", "add '}'"),
        ("dynamic_batching ^{ default_queue_policy { }\n", "'dynamic_batching' block", "'}'"),
        ('name: "x" ^}', "closes nothing", "remove it"),
        ('name: ^"x\n', "not closed", "closing quote"),
        ("name: ^resnet", "takes a quoted string", 'name: "resnet"'),
        ('name: ^"C:\\users"', "invalid escape", "backslash"),
        ("name: ^\u201cx\u201d", "typographic quote", '"'),
        ('name ^= "x"', "unexpected '='", "':'"),
        ("^// note", "unexpected '/'", "#"),
        ('^{"name": "x"}', "starts with '{'", "not JSON"),
        ("max_batch_size:^", "not the end of the file", "max_batch_size: 1"),
        ("max_batch_size: ^99999999999", "out of range", ""),
        ("max_batch_size: 1 ^max_batch_size: 2", "given twice", "keep one"),
        ("dynamic_batching {} ^sequence_batching {}", "cannot be used with", "keep one"),
    ],
)
def test_a_common_mistake_is_named_with_its_hint(marked, message, hint):
    error = fault(marked)
    assert message in error.message
    assert hint in error.hint


@pytest.mark.parametrize(
    ("template", "placeholder"),
    [
        ("max_batch_size: %s", "${size}"),
        ("max_batch_size: %s", "{{ size }}"),
        ("max_batch_size: %s", "{size}"),
        ("max_batch_size: %s", "<size>"),
        ("max_batch_size: %s", "MAX_BATCH"),
        ("name: %s", "<model name>"),
        ('name: "m"\n%s', "${more}"),
        ("input { data_type: %s\n}", "TYPE_#DTYPE"),
        ("input { data_type: %s }", "TYPE_${T}"),
        ("input { dims: [-1, %s]\n}", "#size"),
    ],
)
def test_an_unfilled_placeholder_is_an_error(template, placeholder):
    error = fault(template % f"^{placeholder}")
    assert error.message == f"the placeholder {placeholder} was not filled in"


@pytest.mark.parametrize("placeholder", ["${dir}", "{{dir}}", "<model dir>"])
def test_a_placeholder_in_a_string_is_a_warning(placeholder):
    assert warnings_of(f'name: "{placeholder}"') == [
        f"c:1:8: {placeholder} looks like a placeholder that was not filled in"
    ]


@pytest.mark.parametrize(
    "text", ['# "${x}" {{y}} <size>', 'name: "<s>"', 'name: "<unk>"', 'name: "<b>Say {text}</b>"']
)
def test_comments_and_prompts_hold_no_placeholders(text):
    assert warnings_of(text) == []


def test_a_map_entry_is_never_lost_silently():
    text = 'metric_tags [{ key: "a" value: "1" },\n{ key: "a" value: "2" },\n{ value: "3" }]'
    assert warnings_of(text) == [
        "c:2:8: 'metric_tags' has the key 'a' twice; only the last value counts",
        "c:3:1: this entry of 'metric_tags' has no key",
    ]


def test_every_truncation_of_a_file_parses_or_is_explained():
    text = TEXT + 'parameters { key: "a" value: < string_value: "b\\"" > }'
    for end in range(len(text)):
        try:
            parse.parse_text(text[:end])
        except ConfigError as error:
            assert "^" in explain(error, ConfigText("c", text[:end]))
