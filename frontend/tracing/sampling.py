"""Chooses the requests to trace, and continues a client's trace."""

import re
from typing import Final

from msgspec import Struct
from opentelemetry.trace import TraceState

from shoal.frontend.parameters import Headers
from shoal.ipc.reports.traces import TraceRules

_TRACEPARENT: Final = re.compile(
    rb"([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)
# OpenTelemetry's own parser would write a client's mistakes, and its text, to the log.
_STATE_MEMBER: Final = re.compile(
    r"([a-z][a-z0-9_*/-]{0,255}|[a-z0-9][a-z0-9_*/-]{0,240}@[a-z][a-z0-9_*/-]{0,13})"
    r"=([ -+\--<>-~]{0,255}[!-+\--<>-~])"
)
_MAX_STATE_MEMBERS: Final = 32


class Parent(Struct):
    trace_id: bytes
    span_id: int
    sampled: bool
    state: str


class Sample(Struct):
    parent: Parent | None
    counted: bool  # Whether the scheduler must take it from `count`, and may decline it.


class Sampler:
    """Each frontend takes every Nth of its own requests, which makes one in N of all of them."""

    def __init__(self) -> None:
        self._passed: dict[str, int] = {}  # Requests since the last that was taken, by rule.

    def sample(self, rules: TraceRules, model: str, headers: Headers) -> Sample | None:
        key = model if model in rules else ""
        rule = rules.get(key)
        if rule is None or not rule.level:
            return None
        parent = parent_in(headers)
        if parent is not None and parent.sampled:
            return Sample(parent, False)
        if not (rule.rate and rule.count):
            return None
        passed = self._passed[key] = self._passed.get(key, 0) + 1
        if passed < rule.rate:
            return None
        self._passed[key] = 0
        return Sample(parent, rule.count > 0)


def parent_in(headers: Headers) -> Parent | None:
    """None unless there is exactly one `traceparent`, and it is well formed."""
    parents, states = [], []
    for name, value in headers:
        if (name := name.lower()) == b"traceparent":
            parents.append(value.strip())
        elif name == b"tracestate":
            states.append(value)
    if len(parents) != 1 or not (match := _TRACEPARENT.fullmatch(parents[0])):
        return None
    version, trace_id, span_id, flags, more = match.groups()
    if version == b"ff" or (version == b"00" and more):
        return None
    if not (int(trace_id, 16) and int(span_id, 16)):
        return None
    state = read_state(b",".join(states).decode("latin-1")).to_header() if states else ""
    return Parent(
        bytes.fromhex(trace_id.decode()), int(span_id, 16), bool(int(flags, 16) & 1), state
    )


def read_state(text: str) -> TraceState:
    """Empty if any of it is malformed."""
    members: dict[str, str] = {}
    for member in filter(None, (part.strip(" \t") for part in text.split(","))):
        match = _STATE_MEMBER.fullmatch(member)
        if not match or match[1] in members or len(members) == _MAX_STATE_MEMBERS:
            return TraceState()
        members[match[1]] = match[2]
    return TraceState(list(members.items()))
