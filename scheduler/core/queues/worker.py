"""What a queue knows of a worker, and the batch that passes between them.

`instances.runner.BatchRunner` implements `Worker`. Queues know nothing of processes, restarts or
devices, so they can be read and changed without the `instances` package.
"""

from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import SequenceState
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.requests.job import Job


class Batch(Struct):
    jobs: list[Job]
    started_ns: int
    rescheduled: bool = False  # Whether the model had asked to see all of these jobs again.
    blameless: bool = False  # Whether it was lost through no fault of its requests.


class AheadSender(Protocol):
    """The queue that has sent a busy worker its next batch: see `ahead.py`."""

    def recall_from(self, worker: "Worker") -> None:
        """The worker is going away, and must not start that batch."""

    def take_sent_batch(self, worker: "Worker", started: bool) -> Batch | None:
        """The worker has ended its running batch. Return the next, if it has `started` that."""


class Worker(Protocol):
    """A worker process that has loaded its model, and runs one batch at a time."""

    batches_started: int
    rate_limited: bool  # If not, `may_run` is always true and need not be called.
    on_gpu: bool

    @property
    def peer(self) -> Peer: ...

    @property
    def working(self) -> bool:
        """Whether it is alive, and is not being retired."""

    @property
    def waits_for_resources(self) -> bool:
        """Whether other instances hold rate limiter resources that it needs."""

    @property
    def can_take_next(self) -> bool:
        """Whether it is busy, and may be sent its next batch already."""

    def may_run(self) -> bool:
        """Ask when a batch is due. After a False, the queue is advanced when the turn comes."""

    def run(self, batch: Batch) -> None: ...

    def expect_next(self, sender: AheadSender) -> None:
        """`sender` has sent this worker its next batch."""

    def resumable_jobs(self) -> Iterator[Job]:
        """The jobs that the model has rescheduled, and whose clients have room for more."""


class SequenceOwner(Protocol):
    """The queue of a model with sequences, as one of its workers sees it."""

    def needs(self, worker: "SequenceWorker") -> bool:
        """Whether the worker has open sequences, and so must take batches even if retiring."""

    def store_state(self, message: SequenceState) -> None: ...

    def worker_killed(self, worker: "SequenceWorker", failure: Failure) -> None:
        """The worker has been sent SIGKILL, and may take long to exit."""


class SequenceWorker(Worker, Protocol):
    """A sequence stays on one worker, so its queue needs to know a little more."""

    @property
    def retiring(self) -> bool: ...

    def serve_sequences_of(self, owner: SequenceOwner) -> None: ...

    def client_has_room(self, job: Job) -> bool:
        """Whether the client of a rescheduled job has read enough for the job to run again."""

    def fail_work(self, failure: Failure) -> None:
        """Answer all of its requests now, whatever the process may still send."""

    def stop_if_drained(self) -> None:
        """It is retiring, and its last sequence has ended."""
