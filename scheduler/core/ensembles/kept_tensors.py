"""An ensemble's share of the space that all queues have in common.

In a plain chain, a request that waits holds only the inputs of the step that it waits for, and that
step's queue counts them. In any other ensemble it also keeps tensors for later steps.
"""

from typing import Protocol

from shoal.ipc.messages.base import Failure
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.queue_space import ALL_QUEUES_FULL, QueueSpace, QueueUsage
from shoal.scheduler.core.requests.reply_sender import cannot_take


class TensorKeeper(Protocol):
    """One request to the ensemble. `flow.Flow` implements it."""

    job: Job

    def abort(self, failure: Failure) -> None: ...


class KeptTensors:
    """Counts what one ensemble's requests keep, and lets `QueueSpace` treat that as a queue."""

    def __init__(self, label: str, space: QueueSpace) -> None:
        self._label = label
        self._space = space
        self._bytes_by_keeper: dict[TensorKeeper, int] = {}  # In order of arrival.
        self._size_bytes = 0

    def add(self, keeper: TensorKeeper, size_bytes: int) -> None:
        """Count more bytes for a request. They count until it ends, even if freed sooner.

        A negative size takes off the bytes that the queue of one of its steps counts for now.
        """
        self._bytes_by_keeper[keeper] = self._bytes_by_keeper.get(keeper, 0) + size_bytes
        self._size_bytes += size_bytes
        self._space.join(self)
        self._space.add(0, size_bytes)

    def remove(self, keeper: TensorKeeper) -> None:
        size_bytes = self._bytes_by_keeper.pop(keeper)
        self._size_bytes -= size_bytes
        self._space.remove(0, size_bytes)
        if not self._bytes_by_keeper:
            self._space.leave(self)

    def usage(self) -> QueueUsage | None:
        """None if there is only one request. The oldest is running, so it is never refused."""
        keepers = self._bytes_by_keeper
        if len(keepers) == 1:
            return None
        return QueueUsage(len(keepers), self._size_bytes, next(iter(keepers)).job.arrived_ns)

    def refuse_newest(self) -> None:
        next(reversed(self._bytes_by_keeper)).abort(cannot_take(self._label, ALL_QUEUES_FULL))
