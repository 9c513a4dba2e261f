"""Finds a request's sequence, in whichever generation of its model it began.

Frontends send a request to the newest generation, or to any version under `shoal.traffic`.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Final, Protocol

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec
from shoal.config.request_checks import RequestChecker
from shoal.config.scheduling import ControlKind
from shoal.config.traffic import take_turns
from shoal.errors import Code, ShoalError, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import MAX_SEQUENCE_ID_CHARACTERS, Infer
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.routing.directory import ModelDirectory
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.sequences.flags import SequenceId, id_of
from shoal.scheduler.core.sequences.sequence import Sequence

_MAX_ENDINGS: Final = 16_384  # Beyond this, a client is told only that its sequence is not open.


class SequenceHost(Protocol):
    """One generation's `SequenceDispatcher`, as the router sees it."""

    spec: ModelSpec
    checker: RequestChecker
    version: int
    sequences: dict[SequenceId, Sequence]

    def submit(self, job: Job, alone: bool = False) -> None: ...

    def admit(self, job: Job) -> None: ...

    def enqueue(self, job: Job) -> None:
        """Queue a job that has been checked, and whose sequence is known to belong here."""

    def supersede(self, sequence: Sequence) -> None:
        """Close a sequence whose id has been started again in another generation."""

    def cut(self, sequence: Sequence, why: str) -> None: ...


class SequenceRouter:
    """One for each model, shared by its generations."""

    def __init__(self, name: str, directory: ModelDirectory) -> None:
        self.hosts: dict[int, SequenceHost] = {}  # By the id of their generation.
        self._name = name
        self._directory = directory
        self._endings: OrderedDict[SequenceId, Failure] = OrderedDict()
        self._shares: dict[Generation, int] = {}
        self._turns: Iterator[Generation] = iter(())

    def add(self, generation: int, host: SequenceHost) -> None:
        self.hosts[generation] = host

    def remove(self, generation: int) -> None:
        del self.hosts[generation]

    def choose_host(
        self, infer: Infer, asked: SequenceHost, generation: Generation
    ) -> SequenceHost:
        """Choose where a new sequence starts. `asked`, of that `generation`, received its start.

        Frontends divide requests among versions, and long sequences would skew those shares. So
        `shoal.traffic` is applied again here, to starts only.
        """
        if infer.pinned or len(self.hosts) == 1 or asked.spec.iterative:
            return asked
        if self._directory.switch_awaited_by(generation):
            return asked  # It does not serve yet, so a rollout has chosen it.
        shares = self._directory.default_shares(self._name)
        if shares != self._shares:
            self._shares, self._turns = shares, take_turns(shares)
        if len(shares) > 1 and (host := self.hosts.get(next(self._turns).id)):
            with suppress(ShoalError):
                check_for(host.checker, host.spec.decoupled, infer, asked.spec)
                return asked if host.spec.iterative else host
        return asked

    def owner_of(self, infer: Infer, asked: SequenceHost) -> SequenceHost:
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

    def find(self, infer: Infer, version: int, spec: ModelSpec) -> SequenceHost | None:
        """Raises `ShoalError` if its sequence was cut, or cannot take what `spec` has admitted."""
        if found := [one for one in self._named(infer, version) if one[1].open]:
            owner, _ = min(found, key=lambda one: one[1].pinned != infer.pinned)
            check_for(owner.checker, owner.spec.decoupled, infer, spec)
            return owner
        if ending := self._endings.get(id_of(infer)):
            raise ending.as_error()
        return None

    def start(self, infer: Infer, version: int, owner: SequenceHost | None = None) -> None:
        self._endings.pop(id_of(infer), None)
        for other, sequence in self._named(infer, version):
            if other is not owner:
                other.supersede(sequence)

    @property
    def keeps_state(self) -> bool:
        """An iterative model has no sequences of more than one request."""
        return not all(one.spec.iterative for one in self.hosts.values())

    def cut(self, sequence_id: SequenceId, version: int | None, why: str) -> None:
        """Let the requests that a sequence has queued run, and no later one.

        `version` is the one that the client named, if it named any.
        """
        for one in self.hosts.values():
            sequence = one.sequences.get(sequence_id)
            if sequence and (not sequence.pinned if version is None else one.version == version):
                one.cut(sequence, why)

    def note_ending(self, sequence_id: SequenceId, failure: Failure) -> None:
        """Remember why it was ended for its client, who may only ask later."""
        self._endings[sequence_id] = failure
        if len(self._endings) > _MAX_ENDINGS:
            self._endings.popitem(last=False)

    def ending(self, sequence_id: SequenceId, why: str, code: Code) -> Failure:
        subject = f"sequence {quote(sequence_id)} of model {self._name!r}"
        return Failure(f"{subject} has ended and its state is lost: {why}; start it again", code)

    def _named(self, infer: Infer, version: int) -> list[tuple[SequenceHost, Sequence]]:
        """Each version has its own ids. Only a client that names none is followed across them."""
        return [
            (one, sequence)
            for one in self.hosts.values()
            if (sequence := one.sequences.get(id_of(infer)))
            and (one.version == version or not (infer.pinned or sequence.pinned))
        ]


class SequenceRouters:
    """The router of each model that has a generation with sequences."""

    def __init__(self, directory: ModelDirectory) -> None:
        self.by_model: dict[str, SequenceRouter] = {}
        self._directory = directory

    def add(self, generation: Generation, host: SequenceHost) -> SequenceRouter:
        name = generation.source.name
        if name not in self.by_model:
            self.by_model[name] = SequenceRouter(name, self._directory)
        self.by_model[name].add(generation.id, host)
        return self.by_model[name]

    def remove(self, generation: Generation) -> None:
        router = self.by_model[generation.source.name]
        router.remove(generation.id)
        if not router.hosts:
            del self.by_model[generation.source.name]


def check_for(
    checker: RequestChecker, decoupled: bool, infer: Infer, admitted_by: ModelSpec
) -> None:
    """Raises `ShoalError` unless a request that one spec has admitted suits another model too."""
    if decoupled != admitted_by.decoupled:
        raise ShoalError("the sequence began before the model's transaction policy changed")
    checker.check_outputs(infer.outputs or ())
    infer.rows = checker.check_inputs(infer.inputs)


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
