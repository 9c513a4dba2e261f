"""No text can forge a record, a priority or an escape, or make a write too large to be atomic."""

import json
import logging
import re
import select
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.log.records import LogEntry, Subject, encode

_PIECES = [*'\n\r\0\x1b\x7f\x85\x9b\u2028\u202e\udc80\U0001f600"\\] =', "\n<0>", "\nE0101 "]
_SHORT = st.lists(st.sampled_from(_PIECES) | st.characters(), max_size=8).map("".join)
HOSTILE = st.builds(lambda text, times: text * times, _SHORT, st.sampled_from([1, 1, 1, 400]))
NAMES = ["model", "version", "instance", "request_id", "method", "path"]


def written(message, form="default", journal=False, level=logging.ERROR, process="p", **fields):
    record = LogEntry(86400.5, level, 7, process, message, fields)
    return list(encode(record, form, journal, select.PIPE_BUF))


@pytest.mark.parametrize("form", ["default", "ISO8601", "json"])
@settings(max_examples=40, deadline=None)
@given(message=HOSTILE, text=HOSTILE, journal=st.booleans())
def test_no_text_forges_anything(form, message, text, journal):
    fields = dict.fromkeys(NAMES, text) | {"request_ids": [text] * 20}
    for data in written(message, form, journal, process=text, **fields):
        assert len(data) <= select.PIPE_BUF
        assert data.endswith(b"\n")
        lines = data.decode().splitlines()
        assert len(lines) == data.count(b"\n")
        assert "Cc" not in map(unicodedata.category, set("".join(lines)) - {"\t"})
        assert "\u202e" not in data.decode()
        if journal:
            assert all(line.startswith("<3>") for line in lines)
            lines = [line[3:] for line in lines]
        assert all(line.startswith("    ") for line in lines[1:])
        if form == "json":
            (record,) = map(json.loads, lines)
            assert list(record) == ["time", "level", "pid", "process", *fields, "message"]
            json.dumps(record, ensure_ascii=False).encode()  # No lone surrogate.
        else:
            head = re.sub(r'"(?:[^"\\]|\\.)*"', "Q", lines[0].partition("]")[0])
            assert re.match(r"E0102 00:00:00\.500000 7 |1970-01-02T00:00:00Z E 7 ", head)
            assert re.findall(r" (\w+)=", head) == list(fields)


@pytest.mark.parametrize(
    ("level", "expected"),
    [(10, b"<7>V"), (20, b"<6>I"), (30, b"<4>W"), (40, b"<3>E"), (50, b"<3>E")],
)
def test_each_level_has_its_priority(level, expected):
    assert written("", journal=True, level=level)[0].startswith(expected)


def test_the_text_format():
    assert written("a\nb", model="m", request_id="x y") == [
        b'E0102 00:00:00.500000 7 p model=m request_id="x y"] a\n    b\n'
    ]


def test_a_long_message_is_split_between_its_lines():
    message = "\n".join(f"line {number}" for number in range(1000))
    parts = [json.loads(data)["message"] for data in written(message, "json")]
    assert len(parts) > 1
    assert "\n".join(parts) == message


def test_a_huge_message_keeps_both_ends():
    parts = [json.loads(data)["message"] for data in written(f"a{'x' * 10**6}z", "json")]
    assert re.fullmatch(r"ax{8191} \[\d+ characters left out] x{8191}z", "".join(parts))


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ((), {}),
        (("",), {}),
        (("a",), {"request_id": "a"}),
        (("a", ""), {"request_ids": ["a"]}),  # The line may be about the other.
        (("a", "b"), {"request_ids": ["a", "b"]}),
    ],
)
def test_a_batch_is_not_taken_for_one_request(ids, expected):
    assert Subject(request_ids=ids).fields() == expected
