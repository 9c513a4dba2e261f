"""Finds a request's sequence, in whichever generation of its model it began.

Frontends send a request to the newest generation, or to any version under `shoal.traffic`.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Final, cast

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec
from shoal.config.request_checks import RequestChecker
from shoal.config.scheduling import ControlKind
from shoal.config.traffic import take_turns
from shoal.errors import Code, ShoalError, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import MAX_SEQUENCE_ID_CHARACTERS, Infer
from shoal.scheduler.core.directory import Directory
from shoal.scheduler.core.sequences.sequence import Sequence, SequenceId, id_of

if TYPE_CHECKING:
    from shoal.scheduler.core.generation import Generation
    from shoal.scheduler.core.pool import Pool
    from shoal.scheduler.core.sequences.sequencer import Sequencer

_MAX_ENDINGS: Final = 16_384  # Beyond this, a client is told only that its sequence is not open.


class Register:
    """One for each model, shared by its generations."""

    def __init__(self, name: str, directory: Directory) -> None:
        self.sequencers: dict[Sequencer, None] = {}
        self._name = name
        self._directory = directory
        self._endings: OrderedDict[SequenceId, Failure] = OrderedDict()
        self._shares: dict[Generation, int] = {}
        self._turns: Iterator[Generation] = iter(())

    def take_turn(self, infer: Infer, asked: "Sequencer") -> "Sequencer":
        """Where a sequence starts. Others count all requests, and would skew `shoal.traffic`."""
        if infer.pinned or len(self.sequencers) == 1 or asked.spec.iterative:
            return asked
        model = self._directory.models[self._name]
        if model.pending and asked in model.pending.dispatchers():  # A rollout has chosen it.
            return asked
        shares = model.default_shares()
        if shares != self._shares:
            self._shares, self._turns = shares, take_turns(shares)
        if len(shares) > 1 and (spec := (chosen := next(self._turns)).spec).sequences:
            sequencer = cast("Sequencer", cast("Pool", chosen).dispatcher)
            with suppress(ShoalError):
                check_for(sequencer.signature, sequencer.spec.decoupled, infer, asked.spec)
                return asked if spec.iterative else sequencer
        return asked

    def owner_of(self, infer: Infer, asked: "Sequencer") -> "Sequencer":
        """For a request that continues a sequence. Raises `ShoalError`."""
        own = asked.sequences.get(id_of(infer))
        if own and own.open and own.pinned == infer.pinned:
            return asked
        if owner := self.find(infer, asked.version, asked.spec):
            return owner
        raise ShoalError(
            f"model {self._name!r} has no open sequence {quote(id_of(infer))}: "
            "the first request of a sequence must specify the START flag (sequence_start)"
        )

    def find(self, infer: Infer, version: int, spec: ModelSpec) -> "Sequencer | None":
        """Raises `ShoalError` if its sequence was cut, or cannot take what `spec` has admitted."""
        if found := [one for one in self._named(infer, version) if one[1].open]:
            owner, _ = min(found, key=lambda one: one[1].pinned != infer.pinned)
            check_for(owner.signature, owner.spec.decoupled, infer, spec)
            return owner
        if ending := self._endings.get(id_of(infer)):
            raise ending.as_error()
        return None

    def start(self, infer: Infer, version: int, owner: "Sequencer | None" = None) -> None:
        self._endings.pop(id_of(infer), None)
        for other, sequence in self._named(infer, version):
            if other is not owner:
                sequence.superseded = True
                other.roster.close(sequence)

    @property
    def keeps_state(self) -> bool:
        """An iterative model has no sequences of more than one request."""
        return not all(one.spec.iterative for one in self.sequencers)

    def cut(self, sequence_id: SequenceId, version: int | None, why: str) -> None:
        """Let the requests that a sequence has queued run, and no later one.

        `version` is the one that the client named, if it named any.
        """
        for one in self.sequencers:
            sequence = one.sequences.get(sequence_id)
            if sequence and (not sequence.pinned if version is None else one.version == version):
                one.roster.cut(sequence, None, why)

    def note_ending(self, sequence_id: SequenceId, failure: Failure) -> None:
        """Remember why it was ended for its client, who may only ask later."""
        self._endings[sequence_id] = failure
        if len(self._endings) > _MAX_ENDINGS:
            self._endings.popitem(last=False)

    def ending(self, sequence_id: SequenceId, why: str, code: Code) -> Failure:
        subject = f"sequence {quote(sequence_id)} of model {self._name!r}"
        return Failure(f"{subject} has ended and its state is lost: {why}; start it again", code)

    def _named(self, infer: Infer, version: int) -> list[tuple["Sequencer", Sequence]]:
        """Each version has its own ids. Only a client that names none is followed across them."""
        return [
            (one, sequence)
            for one in self.sequencers
            if (sequence := one.sequences.get(id_of(infer)))
            and (one.version == version or not (infer.pinned or sequence.pinned))
        ]


def check_for(
    signature: RequestChecker, decoupled: bool, infer: Infer, admitted_by: ModelSpec
) -> None:
    """Raises `ShoalError` unless a request that one spec has admitted suits another model too."""
    if decoupled != admitted_by.decoupled:
        raise ShoalError("the sequence began before the model's transaction policy changed")
    signature.check_outputs(infer.outputs or ())
    infer.rows = signature.check_inputs(infer.inputs)


def check_id(infer: Infer, spec: ModelSpec) -> None:
    """Raises `ShoalError` unless the request can be part of a sequence of this model."""
    sequence_id = id_of(infer)
    model = f"model {spec.name!r}"
    if not sequence_id:
        raise ShoalError(f"a request to {model} needs a sequence_id, and not 0 or an empty one")
    is_text = isinstance(sequence_id, str)
    if id_is_text(spec) not in (None, is_text):
        wanted = "an integer" if is_text else "a string"
        raise ShoalError(f"{model} needs {wanted} as its sequence_id, not {quote(sequence_id)}")
    if isinstance(sequence_id, str) and len(sequence_id) > MAX_SEQUENCE_ID_CHARACTERS:
        raise ShoalError(f"a sequence_id may have {MAX_SEQUENCE_ID_CHARACTERS} characters at most")


def check_distinct(sequence_id: SequenceId, live: Iterable[SequenceId], spec: ModelSpec) -> None:
    """A 32-bit control gets the low bits of an id. Raises `ShoalError` if another has the same."""
    controls = spec.sequences.controls if spec.sequences else ()
    narrow = any(one.signal is ControlKind.ID and one.datatype.endswith("32") for one in controls)
    if not narrow or isinstance(sequence_id, str):
        return
    for other in live:
        if isinstance(other, int) and other != sequence_id and (other - sequence_id) % 2**32 == 0:
            raise ShoalError(
                f"model {spec.name!r} sees only the low 32 bits of sequence_id {sequence_id}, "
                "and another open sequence has the same; choose another id"
            )


def id_is_text(spec: ModelSpec) -> bool | None:
    """None if the model has no control for the id, and so takes either kind."""
    for control in spec.sequences.controls if spec.sequences else ():
        if control.signal is ControlKind.ID:
            return control.datatype == BYTES
    return None
