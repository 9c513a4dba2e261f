"""The open sequences of a model under test, which in a server the scheduler would track."""

from collections.abc import Sequence

from msgspec import Struct

from shoal.config.model import ModelSpec
from shoal.config.scheduling import Sequences
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START
from shoal.ipc.shm.tensors import Array
from shoal.scheduler.core.sequences.flags import SequenceId
from shoal.scheduler.core.sequences.router import check_distinct, check_id
from shoal.testing.tensors import to_infer
from shoal.workers.backends import Request
from shoal.workers.execution.local_batch import LocalRequest, synthetic_sequence_id


class _OpenSequence(Struct):
    slot: int
    state: dict[str, Array] = {}


class OpenSequences:
    """Gives each sequence a slot and keeps its state, from its first request to its last."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._label = f"model {spec.name!r}"
        self._open: dict[SequenceId, _OpenSequence] = {}

    def state(self, sequence: SequenceId) -> dict[str, Array]:
        if sequence not in self._open:
            raise ShoalError(f"{self._label} has no sequence {sequence!r}", Code.NOT_FOUND)
        return dict(self._open[sequence].state)

    def admit(self, requests: Sequence[Request]) -> list[LocalRequest]:
        """Give each request its sequence's slot and state, or refuse them all."""
        iterative = self._spec.iterative
        for request in requests if iterative else ():  # Each request is a sequence of its own.
            own = request.correlation_id or synthetic_sequence_id(self._spec, request.ticket)
            request.correlation_id, request.flags = own, SEQUENCE_START
        if (config := self._spec.sequences) is None:
            return [LocalRequest(request) for request in requests]
        if len({request.correlation_id for request in requests}) < len(requests):
            raise ShoalError("a batch has at most one request of each sequence")
        opened = dict(self._open)
        batch = []
        for request in requests:
            check_id(to_infer(request), self._spec)
            sequence = request.correlation_id
            if request.flags & SEQUENCE_START:
                if not iterative:
                    check_distinct(sequence, opened, self._spec)
                held = opened.get(sequence)
                opened[sequence] = _OpenSequence(
                    held.slot if held else self._free_slot(opened, config)
                )
            elif sequence not in opened:
                message = f"sequence {sequence!r} has not started: give sequence_start=True"
                raise ShoalError(message)
            slot = opened[sequence].slot if config.direct else -1
            batch.append(LocalRequest(request, slot, opened[sequence].state))
        ended = {one.correlation_id for one in requests if iterative or one.flags & SEQUENCE_END}
        self._open = {sequence: one for sequence, one in opened.items() if sequence not in ended}
        return batch

    def _free_slot(self, opened: dict[SequenceId, _OpenSequence], config: Sequences) -> int:
        # A server would make the sequence wait for a slot, but here none would ever come free.
        if len(opened) >= config.slots:
            message = f"all {config.slots} slots of {self._label} are taken: end a sequence first"
            raise ShoalError(message, Code.UNAVAILABLE)
        return min(set(range(len(opened) + 1)) - {one.slot for one in opened.values()})
