"""Chooses the requests to trace, and reads the W3C headers that continue a client's trace."""

import re
from typing import Final

from msgspec import Struct
from opentelemetry.trace import TraceState

from shoal.frontend.parameters import Headers
from shoal.ipc.reports.traces import TraceRules

_TRACEPARENT: Final = re.compile(
    rb"([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)
# `tracestate` is parsed here, because OpenTelemetry's parser would log a client's malformed text.
_STATE_MEMBER: Final = re.compile(
    r"([a-z][a-z0-9_*/-]{0,255}|[a-z0-9][a-z0-9_*/-]{0,240}@[a-z][a-z0-9_*/-]{0,13})"
    r"=([ -+\--<>-~]{0,255}[!-+\--<>-~])"
)
_MAX_STATE_MEMBERS: Final = 32


class RemoteParent(Struct):
    """The client's span, from the `traceparent` and `tracestate` headers."""

    trace_id: bytes
    span_id: int
    sampled: bool
    state: str


class SamplingDecision(Struct):
    """The decision to trace a request."""

    parent: RemoteParent | None
    # Whether the trace counts against `trace_count`. The scheduler keeps that count for all
    # frontends, so it must grant the trace, and may decline it.
    counted: bool


class Sampler:
    """Samples every Nth request of this frontend, which makes one in N across all frontends."""

    def __init__(self) -> None:
        self._passed: dict[str, int] = {}  # For each rule, the requests since the last sampled one.

    def sample(self, rules: TraceRules, model: str, headers: Headers) -> SamplingDecision | None:
        """Return None unless the request is to be traced."""
        key = model if model in rules else ""
        rule = rules.get(key)
        if rule is None or not rule.level:
            return None
        parent = parent_in(headers)
        if parent is not None and parent.sampled:
            return SamplingDecision(parent, False)
        if not (rule.rate and rule.count):
            return None
        passed = self._passed[key] = self._passed.get(key, 0) + 1
        if passed < rule.rate:
            return None
        self._passed[key] = 0
        return SamplingDecision(parent, rule.count > 0)


def parent_in(headers: Headers) -> RemoteParent | None:
    """Return the client's span, or None unless there is exactly one well-formed `traceparent`."""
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
    return RemoteParent(
        bytes.fromhex(trace_id.decode()), int(span_id, 16), bool(int(flags, 16) & 1), state
    )


def read_state(text: str) -> TraceState:
    """Parse a `tracestate` header. The result is empty if any part of it is malformed."""
    members: dict[str, str] = {}
    for member in filter(None, (part.strip(" \t") for part in text.split(","))):
        match = _STATE_MEMBER.fullmatch(member)
        if not match or match[1] in members or len(members) == _MAX_STATE_MEMBERS:
            return TraceState()
        members[match[1]] = match[2]
    return TraceState(list(members.items()))
