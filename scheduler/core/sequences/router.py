"""Finds a request's sequence, in whichever generation of its model it began.

Frontends know nothing of sequences. They send each request to the newest generation, or to any
version under `shoal.traffic`, so it may arrive at a generation that does not have its sequence.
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

# How many aborted sequences are remembered for each model. The client of one that has been
# forgotten is told only that its sequence is not open.
_MAX_ABORT_ERRORS: Final = 16_384


class SequenceHost(Protocol):
    """One generation's `SequenceDispatcher`, as the router sees it."""

    spec: ModelSpec
    checker: RequestChecker
    version: int
    sequences: dict[SequenceId, Sequence]

    def submit(self, job: Job, alone: bool = False) -> None: ...

    def admit(self, job: Job) -> None:
        """Check and queue a job whose inputs are already held."""

    def enqueue(self, job: Job) -> None:
        """Queue a job that has been checked, and whose sequence is known to belong here."""

    def supersede(self, sequence: Sequence) -> None:
        """Close a sequence whose id has been started again in another generation."""

    def abort_sequence(self, sequence: Sequence, why: str) -> None:
        """Close a sequence. Its queued requests still run, and later ones are told `why`."""


class SequenceRouter:
    """Knows all generations of one model that have sequences, and why past sequences ended."""

    def __init__(self, name: str, directory: ModelDirectory) -> None:
        self.hosts: dict[int, SequenceHost] = {}  # By the id of their generation.
        self._name = name
        self._directory = directory
        # The error for the next request of each aborted sequence, oldest first.
        self._abort_errors: OrderedDict[SequenceId, Failure] = OrderedDict()
        self._shares: dict[Generation, int] = {}  # The weights that `_rotation` was made for.
        # Yields the generations in turn, each as often as its weight says.
        self._rotation: Iterator[Generation] = iter(())

    def add(self, generation: int, host: SequenceHost) -> None:
        self.hosts[generation] = host

    def remove(self, generation: int) -> None:
        del self.hosts[generation]

    def choose_host(
        self, infer: Infer, receiver: SequenceHost, generation: Generation
    ) -> SequenceHost:
        """Choose where a new sequence starts. `receiver`, of that `generation`, got its start.

        Frontends divide requests among versions, and long sequences would skew those shares. So
        `shoal.traffic` is applied again here, to starts only.
        """
        if infer.names_version or len(self.hosts) == 1 or receiver.spec.iterative:
            return receiver
        if self._directory.switch_awaited_by(generation):
            return receiver  # The generation does not serve yet, so a rollout has chosen it.
        shares = self._directory.default_shares(self._name)
        if shares != self._shares:
            self._shares, self._rotation = shares, take_turns(shares)
        if len(shares) <= 1:
            return receiver
        if host := self.hosts.get(next(self._rotation).id):
            with suppress(ShoalError):  # A request that does not suit that version stays here.
                check_redirected(host.checker, host.spec.decoupled, infer, receiver.spec)
                return receiver if host.spec.iterative else host
        return receiver

    def host_of(self, infer: Infer, receiver: SequenceHost) -> SequenceHost:
        """Return the host of the sequence that a request continues, or raise `ShoalError`."""
        own = receiver.sequences.get(id_of(infer))
        if own and own.open and own.names_version == infer.names_version:
            return receiver
        if host := self.find(infer, receiver.version, receiver.spec):
            return host
        raise ShoalError(
            f"model {self._name!r} has no open sequence {quote(id_of(infer))}: "
            "the first request of a sequence must specify the START flag (sequence_start)"
        )

    def find(self, infer: Infer, version: int, spec: ModelSpec) -> SequenceHost | None:
        """Return the host in which a request's sequence is open, or None if it is unknown.

        `version` and `spec` are those of the generation that received the request. Raises
        `ShoalError` if the sequence was aborted, or if the request does not suit its host.
        """
        found = [(host, one) for host, one in self._candidates(infer, version) if one.open]
        if found:
            # Prefer a sequence that named its version if, and only if, this request does.
            host, _ = min(found, key=lambda pair: pair[1].names_version != infer.names_version)
            check_redirected(host.checker, host.spec.decoupled, infer, spec)
            return host
        if failure := self._abort_errors.get(id_of(infer)):
            raise failure.as_error()
        return None

    def start(self, infer: Infer, version: int, host: SequenceHost | None = None) -> None:
        """A request starts its id in `host`. Close any sequence of that id in the other hosts."""
        self._abort_errors.pop(id_of(infer), None)
        for other, sequence in self._candidates(infer, version):
            if other is not host:
                other.supersede(sequence)

    @property
    def keeps_state(self) -> bool:
        """Whether any host keeps state from one request to the next. An iterative one does not."""
        return not all(one.spec.iterative for one in self.hosts.values())

    def abort_sequence(self, sequence_id: SequenceId, version: int | None, why: str) -> None:
        """Abort a sequence wherever it is. Its queued requests still run, but no later one does.

        `version` is the one that the client named, if it named any.
        """
        for one in self.hosts.values():
            sequence = one.sequences.get(sequence_id)
            if sequence is None:
                continue
            is_meant = not sequence.names_version if version is None else one.version == version
            if is_meant:
                one.abort_sequence(sequence, why)

    def remember_abort(self, sequence_id: SequenceId, failure: Failure) -> None:
        """Remember why a sequence was aborted, to tell its client on the next request."""
        self._abort_errors[sequence_id] = failure
        if len(self._abort_errors) > _MAX_ABORT_ERRORS:
            self._abort_errors.popitem(last=False)

    def abort_error(self, sequence_id: SequenceId, why: str, code: Code) -> Failure:
        """Return the error for the requests of a sequence that was aborted."""
        subject = f"sequence {quote(sequence_id)} of model {self._name!r}"
        return Failure(f"{subject} has ended and its state is lost: {why}; start it again", code)

    def _candidates(self, infer: Infer, version: int) -> list[tuple[SequenceHost, Sequence]]:
        """Return the sequences that a request to `version` could mean, each with its host.

        Each version has its own ids. A sequence of another version counts only if neither it nor
        the request names a version.
        """
        return [
            (one, sequence)
            for one in self.hosts.values()
            if (sequence := one.sequences.get(id_of(infer)))
            and (one.version == version or not (infer.names_version or sequence.names_version))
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


def check_redirected(
    checker: RequestChecker, decoupled: bool, infer: Infer, admitted_by: ModelSpec
) -> None:
    """Check a request that goes to another generation than the one it was checked against.

    `checker` and `decoupled` describe the new destination. This also sets `infer.rows` for it.
    Raises `ShoalError` if the request does not suit it.
    """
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


def check_distinct(
    sequence_id: SequenceId, open_ids: Iterable[SequenceId], spec: ModelSpec
) -> None:
    """Raise `ShoalError` if the model could not tell this id from that of an open sequence.

    That can happen when its control input for the id has 32 bits, and so gets only the low bits.
    """
    controls = spec.sequences.controls if spec.sequences else ()
    narrow = any(one.kind is ControlKind.ID and one.datatype.endswith("32") for one in controls)
    if not narrow or isinstance(sequence_id, str):
        return
    for other in open_ids:
        if isinstance(other, int) and other != sequence_id and (other - sequence_id) % 2**32 == 0:
            raise ShoalError(
                f"model {spec.name!r} sees only the low 32 bits of sequence_id {sequence_id}, "
                "and another open sequence has the same; choose another id"
            )


def id_is_text(spec: ModelSpec) -> bool | None:
    """Whether the model takes ids as strings. None if it has no control input for the id."""
    for control in spec.sequences.controls if spec.sequences else ():
        if control.kind is ControlKind.ID:
            return control.datatype == BYTES
    return None
