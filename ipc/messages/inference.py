"""Inference requests and their replies, between a client and the scheduler.

A client is a frontend, or a worker whose model calls another model. Tensors travel as references
to shared memory, never as bytes.
"""

from typing import Final

from msgspec import Struct

from shoal.config.model import Shape
from shoal.ipc.messages.base import Failure, TaggedStruct
from shoal.ipc.reports.models import (
    Refusal,
)
from shoal.ipc.reports.rollouts import OutputDifference
from shoal.ipc.reports.traces import Timing, TraceContext

MAX_DETAILS_BYTES: Final = 1 << 20  # For the id and the parameters of a request or a response.
# A frontend sends a larger request at once under any load, so its coming alone says nothing.
SMALL_BYTES: Final = 64 << 10
SEQUENCE_START: Final = 1  # The bits of `RequestDetails.flags`.
SEQUENCE_END: Final = 2
MAX_SEQUENCE_ID_CHARACTERS: Final = 1024

Parameter = bool | int | float | str


class TensorPiece(Struct, array_like=True, gc=False):
    """Consecutive elements of a tensor that was split or rejoined: see `shoal.ipc.shm.pieces`."""

    block: int
    offset: int
    size_bytes: int
    block_bytes: int
    elements: int
    # Only a reader can find an element of BYTES. It passes over this many, and takes `elements`.
    skipped: int = 0
    cut: int = 0  # If so, the number of the split, by which a reader remembers where it got to.


class TensorRef(Struct, array_like=True, gc=False):
    """A reference to a tensor in shared memory. Several may lie in one block."""

    name: str
    datatype: str
    shape: Shape
    block: int
    offset: int  # From the start of the block.
    size_bytes: int
    block_bytes: int = 0  # The size of the whole block, which is what a hold on it keeps.
    digest: bytes = b""  # Of its bytes, if the response cache may need it.
    pieces: list[TensorPiece] | None = (
        None  # If set, it lies in these, and `block` is 0, which is none.
    )


class RequestDetails(Struct, array_like=True, gc=False):
    """What a client may say about a request besides its tensors. Most say nothing."""

    id: str = ""
    parameters: dict[str, Parameter] | None = None
    correlation_id: int | str = 0
    flags: int = 0
    priority: int = 0
    timeout_us: int = 0
    trace: TraceContext | None = None  # Not the client's: the scheduler's, or a calling model's.


class Infer(TaggedStruct):
    id: int  # Chosen by the frontend.
    generation: int  # The one whose spec the request was checked against.
    rows: int
    size_bytes: int  # What the request counts for in a queue.
    inputs: list[TensorRef]
    outputs: list[str] | None = None  # None asks for all.
    details: RequestDetails | None = None
    pinned: bool = False  # Whether the client named the version.
    ticket: int = 0  # The scheduler's name for it, by which it is known to the worker.
    hashes_outputs: bool = False  # Whether its outputs need digests.
    hashing_ns: int = 0  # What its inputs' digests took.
    slot: int = -1  # Its place in the batch, under the direct strategy for sequences.
    state: list[TensorRef] | None = None  # Its sequence's, by input name. Any other is as at first.


class ModelCall(TaggedStruct):
    """A request from one model to another. The scheduler checks it, and answers with `Reply`."""

    id: int
    model: str
    version: int | None
    inputs: list[TensorRef]
    outputs: list[str]
    details: RequestDetails
    streaming: bool  # Whether the caller can take more than one response.
    blocking: bool  # Whether the caller's batch certainly cannot end without it.
    origin: int = 0  # The first ticket of the batch that started the calling thread, if known.


class TracedInfer(TaggedStruct):
    """In place of `Infer`, for a request that the frontend has sampled."""

    infer: Infer
    context: TraceContext
    counted_for: str | None = (
        None  # The model, if it is under a `count`. `TraceGranted` then answers.
    )


class TraceGranted(TaggedStruct):
    id: int
    granted: bool  # If not, the count is used up, and the request runs without a trace.


class JobTimed(TaggedStruct):
    """To the frontend that sampled a request, as each of its jobs ends."""

    timing: Timing


class Cancel(TaggedStruct):
    id: int  # To a worker, the ticket.


class StreamCredit(TaggedStruct):
    """The reader has taken this much of a stream: see `shoal.ipc.credit`."""

    id: int  # To a worker, the ticket.
    size_bytes: int


class Refused(TaggedStruct):
    """For the statistics: the frontend refused a request, and never sent it."""

    generation: int  # 0 if it did not get as far as choosing one.
    refusal: Refusal = Refusal.MEMORY


class SequenceRequestLost(TaggedStruct):
    """The frontend refused a request of a sequence, so no later one may run on its state."""

    model: str
    version: int | None  # If the client named one.
    sequence_id: int | str
    reason: str


class Reply(TaggedStruct):
    """One of a request's responses. Whoever receives it must release its outputs' blocks."""

    id: int
    outputs: list[TensorRef]
    version: int = 0
    failure: Failure | None = None
    parameters: dict[str, Parameter] | None = None
    final: bool = True


class CompareOutputs(TaggedStruct):
    """To a frontend: two releases' outputs for one request. It must release both."""

    id: int
    old: list[TensorRef]
    new: list[TensorRef]


class OutputsCompared(TaggedStruct):
    id: int
    differences: list[OutputDifference]  # One for each output that is not the same.
