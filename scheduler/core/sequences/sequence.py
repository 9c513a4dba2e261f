"""One sequence, and its requests that have yet to run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct, field

from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START, Infer, TensorRef
from shoal.scheduler.core.job import Job

if TYPE_CHECKING:
    from shoal.scheduler.core.sequences.seat import Seat

SequenceId = int | str


class Chain:
    """Jobs in order, linked so that one in the middle can leave at no more cost than the first."""

    __slots__ = ("_next", "_previous", "starts")

    def __init__(self) -> None:
        self.starts = 0  # How many of them start the sequence.
        self._next: dict[Job | None, Job | None] = {None: None}  # A ring: None joins its ends.
        self._previous: dict[Job | None, Job | None] = {None: None}

    def __iter__(self) -> Iterator[Job]:
        job = None
        while job := self._next[job]:
            yield job

    @property
    def first(self) -> Job | None:
        return self._next[None]

    def insert(self, job: Job, before: Job | None) -> None:
        """Before None is last."""
        previous = self._previous[job] = self._previous[before]
        self._next[job] = before
        self._next[previous] = self._previous[before] = job
        self.starts += starts(job.infer)

    def remove(self, job: Job) -> Job | None:
        """Return the one that followed it."""
        previous, following = self._previous.pop(job), self._next.pop(job)
        self._next[previous], self._previous[following] = following, previous
        self.starts -= starts(job.infer)
        return following


class Sequence(Struct, eq=False):
    """All that goes by one id until it has nothing left to do. A restart continues in its slot."""

    id: SequenceId
    pinned: bool = False  # Whether its client named the version.
    open: bool = True  # Whether it takes a request that is not a start.
    superseded: bool = False  # Whether another generation has since started its id.
    jobs: Chain = field(default_factory=Chain)  # Waiting.
    offered: Job | None = None  # The first of those, or `current` again, while it is in a queue.
    current: Job | None = None  # Begun, and not yet out of the next one's way.
    in_batch: bool = False
    rescheduled: bool = False
    unanswered: int = 0  # How many have begun and are still to have their last response.
    seat: "Seat | None" = None
    slot: int = 0
    state: dict[str, TensorRef] = {}  # Held, by input name.


def id_of(infer: Infer) -> SequenceId:
    return infer.details.correlation_id if infer.details else 0


def starts(infer: Infer) -> bool:
    return bool(infer.details and infer.details.flags & SEQUENCE_START)


def ends(infer: Infer) -> bool:
    return bool(infer.details and infer.details.flags & SEQUENCE_END)


def did_not_run(reason: str) -> str:
    """Why a sequence is cut, given why one of its requests was refused or lost."""
    return f"a request of it did not run ({reason})"
