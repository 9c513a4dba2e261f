"""Forms a test's requests into batches and splits oversized ones, by the scheduler's own rules.

The requests count as arriving at the same moment, with no others to follow. Nothing really waits:
when no batch is due, time jumps to the end of `max_queue_delay_microseconds`.

Only the batching policy (`queue_for`) and the lanes are the scheduler's. There is no dispatcher or
`Backlog` here, and so no priorities, queue limits, timeouts, deadlines or retries.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

import numpy as np
from msgspec.structs import replace

from shoal.config.model import ModelSpec
from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.scheduler.core.gates.split_rules import check_rejoinable, piece_failure, piece_rows
from shoal.scheduler.core.queues.batching import queue_for
from shoal.scheduler.core.queues.lanes import Lanes
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.sequences.sequence import SlotQueue
from shoal.scheduler.core.sequences.state import shapes_of
from shoal.testing.tensors import Outputs, describe, to_infer, to_outputs
from shoal.workers.execution.local_batch import LocalRequest

_ARRIVAL_NS: Final = 0
_NO_CLIENT: Final[Any] = None  # A job's client gets its reply, and a queue never replies.


def run_in_batches(
    spec: ModelSpec,
    requests: Sequence[LocalRequest],
    execute: Callable[[Sequence[LocalRequest]], list[LocalRequest]],
    tickets: Iterator[int],
) -> list[list[Outputs | ShoalError]]:
    """Run the requests to their end, and return the responses of each.

    `execute` runs one batch, and returns the requests that the model has rescheduled. `tickets`
    numbers the pieces of any request that is split.
    """
    queue = _LocalQueue(spec)
    # Keyed by the ticket of the request that was split, and by that of each of its pieces.
    splits: dict[int, _OversizedRequest] = {}
    for local in requests:
        if 0 < spec.max_batch_size < local.request.rows:
            split = splits[local.request.ticket] = _OversizedRequest(spec, local, tickets)
            for number, piece in enumerate(split.pieces, start=1):
                splits[piece.request.ticket] = split
                queue.add(piece, number)
        else:
            queue.add(local)

    while batch := queue.take_batch():
        rescheduled = execute(batch)
        while rescheduled and spec.sequences is None:  # They stay together, outside the queue.
            rescheduled = execute(rescheduled)
        for local in rescheduled:  # A sequence queues again, since its state may have a new shape.
            queue.add(local)
        for local in batch:
            if local.request.ticket in splits and isinstance(local.responses[0], ShoalError):
                queue.cancel(splits[local.request.ticket].pieces)

    return [
        [splits[one.request.ticket].result()]
        if one.request.ticket in splits
        else _results(spec, one)
        for one in requests
    ]


class _LocalQueue:
    """The queue that the scheduler would choose for the model, with a `Job` for each request."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._lanes = Lanes(spec)
        is_direct = spec.sequences is not None and spec.sequences.direct
        self._queue = SlotQueue(spec) if is_direct else queue_for(spec)
        self._waiting: dict[int, tuple[Job, LocalRequest]] = {}  # By ticket.

    def add(self, local: LocalRequest, piece: int = 0) -> None:
        """`piece` counts from 1 among the pieces of a request that was split."""
        infer = replace(to_infer(local.request), ticket=local.request.ticket, slot=local.slot)
        job = Job(infer, _NO_CLIENT, _ARRIVAL_NS)
        job.piece = piece
        job.lane = self._lanes.of(job)
        if (sequences := self._spec.sequences) is not None:
            state = {tensor.name: tensor for tensor in describe(local.state)}
            job.lane = job.lane, shapes_of(state, sequences.states, self._spec.max_batch_size > 0)
        self._waiting[infer.ticket] = job, local
        self._queue.add(job)

    def take_batch(self) -> list[LocalRequest]:
        """Remove and return the next batch, which is empty once no request waits."""
        jobs = self._queue.choose(_ARRIVAL_NS) or self._queue.choose(self._queue.due_ns())
        if jobs:
            self._queue.remove(jobs)
        return [self._waiting.pop(job.infer.ticket)[1] for job in jobs]

    def cancel(self, requests: Iterable[LocalRequest]) -> None:
        """Remove any of these requests that are still waiting."""
        for local in requests:
            if waiting := self._waiting.pop(local.request.ticket, None):
                self._queue.remove([waiting[0]])


class _OversizedRequest:
    """A request with more rows than `max_batch_size`, which runs as several pieces."""

    def __init__(self, spec: ModelSpec, whole: LocalRequest, tickets: Iterator[int]) -> None:
        self._spec = spec
        self._rows = piece_rows(whole.request.rows, spec.max_batch_size)
        self.pieces = []
        for rows in self._rows:
            inputs = {
                name: one[rows.start : rows.stop] for name, one in whole.request.inputs.items()
            }
            piece = replace(whole.request, inputs=inputs, rows=len(rows), ticket=next(tickets))
            self.pieces.append(LocalRequest(piece))

    def result(self) -> Outputs | ShoalError:
        """Return the pieces' outputs joined together, or the error of the first that failed."""
        parts = []
        for rows, piece in zip(self._rows, self.pieces, strict=True):
            (result,) = _results(self._spec, piece)
            if isinstance(result, ShoalError):
                return piece_failure(rows, Failure.of(result)).as_error()
            parts.append(result)
        try:
            check_rejoinable(f"model {self._spec.name!r}", self._rows, list(map(describe, parts)))
        except ShoalError as error:
            return error
        whole = Outputs({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        for part in parts:
            whole.parameters |= part.parameters
        return whole


def _results(spec: ModelSpec, local: LocalRequest) -> list[Outputs | ShoalError]:
    return [
        one if isinstance(one, ShoalError) else to_outputs(spec, local.request, one)
        for one in local.responses
    ]
