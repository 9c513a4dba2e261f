"""Passes readiness checks to the `is_ready` method of the model in one worker."""

from collections.abc import Callable
from typing import Final

from shoal.ipc.messages.workers import CallIsReady
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.outbox import Outbox

MAX_WAITING: Final = 4096  # Bounds the callbacks that pile up if `is_ready` hangs.


class ReadinessChecks:
    """Sends the worker one question at a time. All who ask meanwhile share its answer."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._waiting: list[Callable[[str | None], None]] = []

    def ask(self, worker: Peer, answer: Callable[[str | None], None]) -> None:
        if len(self._waiting) >= MAX_WAITING:
            answer("its is_ready has not returned")
            return
        if not self._waiting:
            self._outbox.send(worker, CallIsReady())
        self._waiting.append(answer)

    def answered(self, unavailable_reason: str | None) -> None:
        """Tell all who are waiting why the model is not ready, or None if it is ready."""
        waiting, self._waiting = self._waiting, []
        for answer in waiting:
            answer(unavailable_reason)
