"""What processes tell each other about traced requests.

Only frontends import OpenTelemetry. The scheduler times each job of a traced request, and the
frontend that sampled the request turns those timings into spans.
"""

from typing import Final, Literal

from msgspec import Struct

from shoal.config.server.tracing import TraceRule

# Why a job exists: it is the user's request, a step of an ensemble, a call from a model, or a piece
# of a request that was split.
Role = Literal["request", "step", "call", "piece"]

_LARGEST_ID: Final = 2**64 - 1


class TraceContext(Struct, array_like=True, frozen=True, gc=False):
    """Identifies one span of a trace.

    It carries all that is needed to add a child span, so no process keeps a table of open traces.
    """

    trace_id: bytes
    root_id: int  # The id of the frontend's span. It is random, and never 0.
    state: str = ""  # The client's `tracestate` header.
    started_ns: int = 0  # When the frontend's span began, on the machine's monotonic clock.
    epoch_ns: int = 0  # The Unix time at which that clock read 0.
    frontend: int = 0  # The scheduler's number for the frontend that gets the timings.
    number: int = 0  # The scheduler's number for this span's job. 0 is the frontend's own span.

    def span_id(self, number: int) -> int:
        """The scheduler has no randomness, so span ids count on from the root's, skipping 0."""
        return (self.root_id - 1 + number) % _LARGEST_ID + 1

    def headers(self) -> dict[str, str]:
        """Return the W3C Trace Context headers that make this span the parent of another."""
        parent = f"00-{self.trace_id.hex()}-{self.span_id(self.number):016x}-01"
        return {"traceparent": parent} | ({"tracestate": self.state} if self.state else {})


UNTRACED: Final = TraceContext(b"", 0)  # Stands for the context of a request that is not traced.


class Attempt(Struct, array_like=True):
    """One run of a job in a worker. A job that is retried has several."""

    started_ns: int
    ended_ns: int
    instance: str
    requests: int  # How many requests its batch had. 0 if that is not known.
    input_ns: int = 0
    output_ns: int = 0
    error: str = ""


class Timing(Struct, array_like=True):
    """What happened to one job, which is one request to one model."""

    context: TraceContext
    parent: int  # The `TraceContext.number` of the parent span.
    role: Role
    model: str
    version: int
    request_id: str
    rows: int
    arrived_ns: int
    ended_ns: int
    attempts: list[Attempt]
    left_waiting: bool = False  # Whether the job was still in a queue when it ended.
    piece: int = 0  # Which piece of a split request the job is, counting from 1. Otherwise 0.
    cache_hit: bool = False
    error: str = ""


TraceRules = dict[str, TraceRule]  # By model. The key "" has the rule for all other models.
