"""Turns the scheduler's timings into spans, named as Triton names them."""

from random import randrange

from msgspec import Struct

from shoal.ipc.reports.traces import Attempt, Timing

Attributes = dict[str, str | int | bool]


class SpanData(Struct):
    """One span, before it is converted to OpenTelemetry's types."""

    name: str
    id: int
    parent_id: int  # 0 if the span has no parent.
    started_ns: int  # All times are monotonic.
    ended_ns: int
    attributes: Attributes
    events: dict[str, int] = {}
    error: str = ""


def new_span_id() -> int:
    return randrange(1, 2**64)


def model_attributes(model: str, version: int | None, request_id: str) -> Attributes:
    """Return the attributes that identify a request, each under two names.

    Triton's documentation gives the names without a prefix, and its server writes them with one.
    """
    bare: Attributes = {"model_name": model}
    if version is not None:
        bare["model_version"] = version
    if request_id:
        bare["request_id"] = request_id
    return bare | {f"triton.{name}": value for name, value in bare.items()}


def spans_of(timing: Timing) -> list[SpanData]:
    """Return a job's span, and below it a `queue` and a `compute` span for each attempt."""
    context = timing.context
    own_id = context.span_id(context.number)
    common = model_attributes(timing.model, timing.version, timing.request_id)
    attributes = common | {
        "parent_id": timing.parent,
        "triton.trace_id": context.number,
        "triton.trace_parent_id": timing.parent,
        "shoal.role": timing.role,
        "shoal.rows": timing.rows,
    }
    if timing.piece:
        attributes["shoal.piece"] = timing.piece
    if timing.cache_hit:
        attributes["shoal.cache_hit"] = True
    since_ns, ended_ns = timing.arrived_ns, timing.ended_ns
    events = {"REQUEST_START": since_ns, "QUEUE_START": since_ns, "REQUEST_END": ended_ns}
    parent_id = context.span_id(timing.parent)
    spans = [
        SpanData(
            timing.model, own_id, parent_id, since_ns, ended_ns, attributes, events, timing.error
        )
    ]
    for attempt in timing.attempts:
        spans.append(SpanData("queue", new_span_id(), own_id, since_ns, attempt.started_ns, common))
        spans.append(_compute(attempt, own_id, common))
        since_ns = attempt.ended_ns
    if timing.left_waiting:
        spans.append(SpanData("queue", new_span_id(), own_id, since_ns, ended_ns, common))
    return spans


def _compute(attempt: Attempt, parent_id: int, common: Attributes) -> SpanData:
    started_ns, ended_ns = attempt.started_ns, attempt.ended_ns
    attributes = common | {"shoal.instance": attempt.instance}
    if attempt.requests:
        attributes["shoal.batch_requests"] = attempt.requests
    read_ns = min(started_ns + attempt.input_ns, ended_ns)
    events = {
        "COMPUTE_START": started_ns,
        "COMPUTE_INPUT_END": read_ns,
        "COMPUTE_OUTPUT_START": max(ended_ns - attempt.output_ns, read_ns),
        "COMPUTE_END": ended_ns,
    }
    return SpanData(
        "compute", new_span_id(), parent_id, started_ns, ended_ns, attributes, events, attempt.error
    )
