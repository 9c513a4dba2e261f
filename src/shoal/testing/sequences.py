"""The live sequences of a model under test: what the scheduler would know about them."""

from collections.abc import Sequence

from msgspec import Struct

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec
from shoal.config.scheduling import ControlKind, Sequences
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends import Request
from shoal.workers.execution.local_batch import LocalRequest, made_up_id

SequenceId = int | str


class _Live(Struct):
    slot: int
    state: dict[str, Array] = {}


class LiveSequences:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._model = f"model {spec.name!r}"
        self._live: dict[SequenceId, _Live] = {}

    def state(self, sequence: SequenceId) -> dict[str, Array]:
        if sequence not in self._live:
            raise ShoalError(f"{self._model} has no sequence {sequence!r}", Code.NOT_FOUND)
        return dict(self._live[sequence].state)

    def admit(self, requests: Sequence[Request]) -> list[LocalRequest]:
        """Give each request its sequence's slot and state, or refuse them all."""
        iterative = self._spec.iterative
        for request in requests if iterative else ():  # Each is a sequence of its own.
            own = request.correlation_id or made_up_id(self._spec, request.ticket)
            request.correlation_id, request.flags = own, SEQUENCE_START
        if (rules := self._spec.sequences) is None:
            return [LocalRequest(request) for request in requests]
        if len({request.correlation_id for request in requests}) < len(requests):
            raise ShoalError("a batch has at most one request of each sequence")
        if 0 < self._spec.max_batch_size < len(requests):
            raise ShoalError(
                f"a batch has at most {self._spec.max_batch_size} rows (max_batch_size)"
            )
        live = dict(self._live)
        batch = []
        for request in requests:
            self._check(request, rules)
            sequence = request.correlation_id
            if request.flags & SEQUENCE_START:
                held = live.get(sequence)
                live[sequence] = _Live(held.slot if held else self._free_slot(live, rules))
            elif sequence not in live:
                message = f"sequence {sequence!r} has not started: give sequence_start=True"
                raise ShoalError(message)
            slot = live[sequence].slot if rules.direct else -1
            batch.append(LocalRequest(request, slot, live[sequence].state))
        ended = {one.correlation_id for one in requests if iterative or one.flags & SEQUENCE_END}
        self._live = {sequence: one for sequence, one in live.items() if sequence not in ended}
        return batch

    def _check(self, request: Request, rules: Sequences) -> None:
        if not request.correlation_id:
            raise ShoalError(f"{self._model} runs sequences: give a sequence_id other than 0")
        for control in rules.controls:
            is_text = control.datatype == BYTES
            if control.signal is ControlKind.ID and is_text != isinstance(
                request.correlation_id, str
            ):
                kind = "strings" if is_text else "integers"
                raise ShoalError(f"the sequence ids of {self._model} are {kind}")

    def _free_slot(self, live: dict[SequenceId, _Live], rules: Sequences) -> int:
        if len(live) >= rules.slots:  # A server would have it wait, which here would be for ever.
            message = f"all {rules.slots} slots of {self._model} are taken: end a sequence first"
            raise ShoalError(message, Code.UNAVAILABLE)
        return min(set(range(len(live) + 1)) - {one.slot for one in live.values()})
