"""The batch that the scheduler may send ahead, while a worker still runs the one before it."""

from shoal.ipc.messages.batches import RecallNext, RunNext
from shoal.ipc.messages.inference import Infer
from shoal.workers.link import WorkerLink


class NextBatch:
    """Holds a batch that was sent ahead, until the worker starts it or the scheduler recalls it."""

    def __init__(self, link: WorkerLink) -> None:
        # Checking for a next batch costs a system call, so the executor checks only once the
        # scheduler has sent ahead at least once.
        self.expected = False
        self._link = link
        self._ahead: RunNext | None = None
        link.on(RunNext, self._hold)
        link.on(RecallNext, self._drop)

    def take(self, after: int) -> list[Infer]:
        """Return the batch that follows batch number `after`, or no requests if none is held."""
        with self._link.lock:
            self._link.catch_up()
            ahead, self._ahead = self._ahead, None
        return ahead.requests if ahead is not None and ahead.after == after else []

    def _hold(self, ahead: RunNext) -> None:
        self.expected, self._ahead = True, ahead

    def _drop(self, recall: RecallNext) -> None:
        self._ahead = None
