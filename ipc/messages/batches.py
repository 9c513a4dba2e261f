"""Batches of requests, from the scheduler to a worker, and their results."""

from shoal.ipc.messages.base import TaggedStruct
from shoal.ipc.messages.inference import Infer, Reply, TensorRef


class RunBatch(TaggedStruct):
    requests: list[Infer]


class RunNext(TaggedStruct):
    """A batch to start as soon as the running one has ended, unless it is recalled by then."""

    after: int  # The number of the running one. A worker's first batch is 1.
    requests: list[Infer]


class RecallNext(TaggedStruct):
    pass


class StreamedReply(TaggedStruct):
    """A response that is sent by itself, during its request's batch or after."""

    ticket: int
    reply: Reply


class SequenceState(TaggedStruct):
    """The new state of a request's sequence, by input name. It comes ahead of the response."""

    ticket: int
    state: list[TensorRef]


class BatchDone(TaggedStruct):
    """Ends a batch, and acknowledges that the worker no longer reads its inputs."""

    replies: list[Reply | None]  # In the order of the requests. None is left to `StreamedReply`.
    raised: bool = False  # Whether the batch failed as a whole.
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0
    rescheduled: tuple[int, ...] = ()  # The tickets of those that are to be run again.
    continues: bool = False  # Whether the worker has gone on to the batch that was sent ahead.


class BatchFailedLate(TaggedStruct):
    """A batch that went on after its `BatchDone` has raised. Its requests' failures follow."""

    requests: int
