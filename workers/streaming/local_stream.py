"""A stream whose reader is in the same process: for warming up, and for testing a model."""

import threading

from shoal.errors import Code, ShoalError
from shoal.workers.backends.interface import Response


class LocalStream:
    def __init__(self) -> None:
        self.cancelled = False
        self._results: list[Response | ShoalError] = []
        self._complete = False
        self._settled = threading.Event()  # It is complete, or the model has let go of it.

    def send(
        self, result: Response | ShoalError | None, final: bool, may_wait: bool = True
    ) -> None:
        if self._complete:
            return
        if isinstance(result, Response):  # The model may go on to reuse its arrays.
            outputs = {name: array.copy() for name, array in result.outputs.items()}
            result = Response(outputs, result.parameters)
        if result is not None:
            self._results.append(result)
        if final:
            self._complete = True
            self._settled.set()

    def abandon(self) -> None:
        """Not yet a failure: the request's batch may still answer or reschedule it."""
        self._settled.set()

    def results(self, limit_s: float | None) -> list[Response | ShoalError]:
        """Once its batch has ended: wait for all of its responses."""
        if not self._settled.wait(limit_s):
            raise ShoalError(f"a request had no last response after {limit_s} s", Code.INTERNAL)
        return self._results if self._complete else [*self._results, abandoned()]


def abandoned() -> ShoalError:
    message = "the model let go of the request without sending its last response"
    return ShoalError(message, Code.INTERNAL)
