"""The questions to one worker's `is_ready` that it has yet to answer."""

from collections.abc import Callable
from typing import Final

from shoal.ipc.messages.workers import CallIsReady
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.outbox import Outbox

MAX_WAITING: Final = 4096


class ReadyProbes:
    """One is sent at a time. Those who ask meanwhile share its answer."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._waiting: list[Callable[[str], None]] = []

    def ask(self, worker: Peer, answer: Callable[[str], None]) -> None:
        if len(self._waiting) >= MAX_WAITING:
            answer("its is_ready has not returned")
            return
        if not self._waiting:
            self._outbox.send(worker, CallIsReady())
        self._waiting.append(answer)

    def answered(self, objection: str) -> None:
        waiting, self._waiting = self._waiting, []
        for answer in waiting:
            answer(objection)
