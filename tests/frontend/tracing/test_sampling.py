"""Sampling, W3C headers, and the documents of the trace settings API."""

import subprocess
import sys

import pytest

from shoal.config.server.tracing import TraceRule, Tracing
from shoal.errors import ShoalError
from shoal.frontend.inference.codec.document import read_document
from shoal.frontend.management.trace_settings import describe_tracing, read_trace_changes
from shoal.frontend.tracing.sampling import Sampler, parent_in
from shoal.ipc.reports.traces import TraceContext

TRACE, SPAN = "ab" * 16, "cd" * 8
SAMPLED, UNSAMPLED = f"00-{TRACE}-{SPAN}-01", f"00-{TRACE}-{SPAN}-00"


def headers(*parents, states=()):
    found = [(b"Traceparent", one.encode()) for one in parents]
    return found + [(b"tracestate", one.encode()) for one in states]


@pytest.mark.parametrize(
    "parents",
    [
        [""],
        [SAMPLED, SAMPLED],
        [SAMPLED.upper()],
        [SAMPLED[:-1]],
        [f"{SAMPLED}-more"],
        [f"ff{SAMPLED[2:]}"],
        [SAMPLED.replace(TRACE, "0" * 32)],
        [SAMPLED.replace(SPAN, "0" * 16)],
    ],
)
def test_a_malformed_parent_is_ignored(parents):
    assert parent_in(headers(*parents)) is None


@pytest.mark.parametrize(
    ("states", "kept"),
    [
        (["a=1,,b=2", "\tc@d=3"], "a=1,b=2,c@d=3"),
        (["a=1,a=2"], ""),
        (["a=1,B=é"], ""),
        ([",".join(f"k{n}=1" for n in range(33))], ""),
    ],
)
def test_a_later_version_is_continued_with_whatever_state_is_sound(states, kept, caplog):
    parent = parent_in(headers(f" 01-{TRACE}-{SPAN}-03-more", states=states))
    assert (parent.trace_id.hex(), parent.span_id) == (TRACE, int(SPAN, 16))
    assert (parent.sampled, parent.state, caplog.text) == (True, kept, "")


@pytest.mark.parametrize(
    ("rule", "parents", "taken"),
    [
        (TraceRule(1, 3), [], [3, 6]),
        (TraceRule(1, 3), [UNSAMPLED], [3, 6]),
        (TraceRule(1, 0), [], []),
        (TraceRule(1, 1, 0), [], []),
        (TraceRule(1, 0, 0), [SAMPLED], [1, 2, 3, 4, 5, 6]),
        (TraceRule(0, 1), [SAMPLED], []),
    ],
)
def test_a_models_rule_and_the_parent_decide(rule, parents, taken):
    sampler, rules = Sampler(), {"": TraceRule(1, 1), "m": rule}
    assert [n for n in range(1, 7) if sampler.sample(rules, "m", headers(*parents))] == taken


def test_span_ids_wrap_round_and_are_never_zero():
    assert list(map(TraceContext(b"", 2**64 - 1).span_id, range(3))) == [2**64 - 1, 1, 2]


@pytest.mark.parametrize(
    ("body", "changes"),
    [
        ("", {}),
        ('{"trace_level": [], "other": 1}', {}),
        (
            '{"trace_level": ["TENSORS", "TIMESTAMPS"], "trace_count": "-1"}',
            {"level": 3, "count": -1},
        ),
        ('{"trace_level": null, "trace_rate": null}', {"level": None, "rate": None}),
    ],
)
def test_an_update_is_read(body, changes):
    assert read_trace_changes(read_document(body.encode(), object)) == changes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_update_is_read_however_its_file_was_saved(encoding):
    assert read_trace_changes(
        read_document('{"trace_rate": "5"}\r\n'.encode(encoding), object)
    ) == {"rate": 5}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{", "not valid JSON"),
        ("[1]", "JSON object"),
        ("[" * 101 + "]" * 101, "nested more than"),
        ('{"trace_file": null}', "over the network"),
        ('{"trace_level": "OFF"}', "trace_level"),
        ('{"trace_level": ["OFF", "TIMESTAMPS"]}', "trace_level"),
        ('{"trace_level": [[]]}', "trace_level"),
        ('{"trace_rate": 5}', "in a string"),
        ('{"trace_rate": "-1"}', "trace_rate must be from 0"),
        ('{"trace_count": "-2"}', "trace_count must be from -1"),
        ('{"log_frequency": "2147483648"}', "log_frequency"),
    ],
)
def test_a_bad_update_is_refused(body, expected):
    with pytest.raises(ShoalError, match=expected):
        read_trace_changes(read_document(body.encode(), object))


def test_what_is_read_back_has_the_file_but_no_password():
    assert describe_tracing(Tracing(file="a.json"))["trace_file"] == "a.json"
    tracing = Tracing("opentelemetry", url="https://me:hunter2@h/v1/traces?key=hunter2")
    assert describe_tracing(tracing)["url"] == "https://h/v1/traces"


def test_a_frontend_that_does_not_trace_imports_no_opentelemetry():
    code = (
        "import sys; from shoal.frontend.http.app import Application, Settings;"
        "Application(Settings()); sys.exit('opentelemetry' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
