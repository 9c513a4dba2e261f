"""The batch that a worker may be sent while it is still running the one before."""

from shoal.ipc.messages.batches import RecallNext, RunNext
from shoal.ipc.messages.inference import Infer
from shoal.workers.link import Link


class NextBatch:
    def __init__(self, link: Link) -> None:
        self.expected = False  # Looking costs a system call, so not until one has been sent.
        self._link = link
        self._ahead: RunNext | None = None
        link.on(RunNext, self._hold)
        link.on(RecallNext, self._drop)

    def take(self, after: int) -> list[Infer]:
        """The batch to follow this one, if it has come and has not been recalled."""
        with self._link.lock:
            self._link.catch_up()
            ahead, self._ahead = self._ahead, None
        return ahead.requests if ahead is not None and ahead.after == after else []

    def _hold(self, ahead: RunNext) -> None:
        self.expected, self._ahead = True, ahead

    def _drop(self, recall: RecallNext) -> None:
        self._ahead = None
