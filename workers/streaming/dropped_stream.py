"""The stream of a not-ready request, which only fills a slot and has no reader."""

from typing import Final

from shoal.errors import ShoalError
from shoal.workers.backends.interface import Response

# Theirs count down from here. The scheduler's are positive, and a warm-up's are just below 0.
FIRST_NOT_READY_TICKET: Final = -(1 << 32)


class DroppedStream:
    cancelled = False  # Or a model might clear a slot whose sequence is only between requests.

    def send(
        self, result: Response | ShoalError | None, final: bool, may_wait: bool = True
    ) -> None:
        pass

    def abandon(self) -> None:
        pass
