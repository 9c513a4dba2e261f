"""Turns the scheduler's timings into spans, named as Triton names them."""

from random import randrange

from msgspec import Struct

from shoal.ipc.reports.traces import Attempt, Timing

Attributes = dict[str, str | int | bool]


class Span(Struct):
    name: str
    id: int
    parent_id: int  # 0 is none.
    started_ns: int  # All times are monotonic.
    ended_ns: int
    attributes: Attributes
    events: dict[str, int] = {}
    error: str = ""


def new_span_id() -> int:
    return randrange(1, 2**64)


def identity(model: str, version: int | None, request_id: str) -> Attributes:
    """Triton's documentation has these names bare, and its server writes them with a prefix."""
    bare: Attributes = {"model_name": model}
    if version is not None:
        bare["model_version"] = version
    if request_id:
        bare["request_id"] = request_id
    return bare | {f"triton.{name}": value for name, value in bare.items()}


def spans_of(timing: Timing) -> list[Span]:
    """The model's span, and below it `queue` and `compute` for each time that it ran."""
    context = timing.context
    own_id = context.span_id(context.number)
    common = identity(timing.model, timing.version, timing.request_id)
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
        Span(timing.model, own_id, parent_id, since_ns, ended_ns, attributes, events, timing.error)
    ]
    for attempt in timing.attempts:
        spans.append(Span("queue", new_span_id(), own_id, since_ns, attempt.started_ns, common))
        spans.append(_compute(attempt, own_id, common))
        since_ns = attempt.ended_ns
    if timing.left_waiting:
        spans.append(Span("queue", new_span_id(), own_id, since_ns, ended_ns, common))
    return spans


def _compute(attempt: Attempt, parent_id: int, common: Attributes) -> Span:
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
    return Span(
        "compute", new_span_id(), parent_id, started_ns, ended_ns, attributes, events, attempt.error
    )
