"""What processes say about traced requests. Only frontends know OpenTelemetry."""

from typing import Final, Literal

from msgspec import Struct

from shoal.config.server.tracing import TraceRule

Role = Literal["request", "step", "call", "piece"]

_LARGEST_ID: Final = 2**64 - 1


class TraceContext(Struct, array_like=True, frozen=True, gc=False):
    """A place in a trace. It holds all that is needed to add to it, so nobody keeps a list."""

    trace_id: bytes
    root_id: int  # Of the frontend's span. Random, and not 0.
    state: str = ""  # The client's `tracestate`.
    started_ns: int = 0  # Of the frontend's span, on the monotonic clock that all share.
    epoch_ns: int = 0  # The time of day at which that clock read 0.
    frontend: int = 0  # The scheduler's name for it.
    number: int = 0  # The scheduler's name for one job of the trace. 0 is the frontend's span.

    def span_id(self, number: int) -> int:
        """The core has no randomness, so its jobs' ids count on from the root's, and skip 0."""
        return (self.root_id - 1 + number) % _LARGEST_ID + 1

    def headers(self) -> dict[str, str]:
        """As W3C Trace Context has them."""
        parent = f"00-{self.trace_id.hex()}-{self.span_id(self.number):016x}-01"
        return {"traceparent": parent} | ({"tracestate": self.state} if self.state else {})


UNTRACED: Final = TraceContext(b"", 0)  # For a call that is made for a request without a trace.


class Attempt(Struct, array_like=True):
    """One stay of a job in a worker."""

    started_ns: int
    ended_ns: int
    instance: str
    requests: int  # In its batch. 0 if that is not known.
    input_ns: int = 0
    output_ns: int = 0
    error: str = ""


class Timing(Struct, array_like=True):
    """What happened to one job: a request to one model."""

    context: TraceContext
    parent: int  # A `TraceContext.number`.
    role: Role
    model: str
    version: int
    request_id: str
    rows: int
    arrived_ns: int
    ended_ns: int
    attempts: list[Attempt]
    left_waiting: bool = False  # Whether it ended in a queue.
    piece: int = 0
    cache_hit: bool = False
    error: str = ""


TraceRules = dict[str, TraceRule]  # By model. That of "" is for any other.
