import pytest

from shoal.config.model import ConfigText
from shoal.config.pbtxt.diagnostics import explain
from shoal.errors import ConfigError

TEXT = """\
name: "m"  # input { dims: [9] }
input [
  { name: "a }" dims: [1, -1] },
  { name: "b" }
]
input < name: "c" dims: 4 dims: 5 >
parameters { key: "shoal." "retry" value: { string_value: "no" } }
dynamic_batching { preferred_batch_size: [] default_queue_policy { max_queue_size: 1 } }
"""


def test_an_error_shows_its_place_its_line_and_its_hint():
    error = ConfigError("too big", ("input", 0, "dims", 1), "shrink it")
    assert explain(error, ConfigText("m/config.pbtxt", TEXT)).split("\n") == [
        "m/config.pbtxt:3:27: too big",
        '  |   { name: "a }" dims: [1, -1] },',
        "  |                           ^",
        "  help: shrink it",
    ]


@pytest.mark.parametrize(
    ("field", "place"),
    [
        (("name",), "1:1"),
        (("input", 0, "dims"), "3:17"),
        (("input", 1, "dims"), "4:3"),
        (("input", 2, "dims", 1), "6:33"),
        (("input", 7, "dims"), "2:1"),
        (("parameters", "shoal.retry"), "7:19"),
        (("parameters", "shoal.retry", "string_value"), "7:45"),
        (("parameters", "absent"), "7:1"),
        (("dynamic_batching", "preferred_batch_size", 0), "8:20"),
        (("dynamic_batching", "default_queue_policy", "max_queue_size"), "8:68"),
    ],
)
def test_a_field_is_found_or_else_the_nearest_that_encloses_it(field, place):
    assert explain(ConfigError("x", field), ConfigText("c", TEXT)).startswith(f"c:{place}: x\n")


def test_without_a_line_the_field_is_named():
    error = ConfigError("too big", ("output", 0, "dims"), "shrink it")
    assert explain(error, ConfigText("c", TEXT)) == (
        "c: too big (at output[0].dims)\n  help: shrink it"
    )
    assert explain(error, ConfigText()) == "too big (at output[0].dims)\n  help: shrink it"


def test_the_caret_stays_under_its_field_in_a_long_line_with_tabs():
    text = 'name:\t"' + "x" * 5000 + '"\tbackend: "y"'
    _, line, caret = explain(ConfigError("x", ("backend",)), ConfigText("c", text)).split("\n")
    assert len(line) < 200
    assert line[len(caret) - 1 :] == 'backend: "y"'
