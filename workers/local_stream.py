"""A stream whose reader is in the same process: for warming up, and for testing a model."""

import threading

from shoal.config.errors import Code, ShoalError
from shoal.workers.backends.interface import Response


class LocalStream:
    def __init__(self) -> None:
        self.cancelled = False
        self.results: list[Response | ShoalError] = []
        self.ended = threading.Event()

    def send(
        self, result: Response | ShoalError | None, final: bool, may_wait: bool = True
    ) -> None:
        if self.ended.is_set():
            return
        if isinstance(result, Response):  # The model may go on to reuse its arrays.
            outputs = {name: array.copy() for name, array in result.outputs.items()}
            result = Response(outputs, result.parameters)
        if result is not None:
            self.results.append(result)
        if final:
            self.ended.set()

    def abandon(self) -> None:
        self.send(abandoned(), final=True)


def abandoned() -> ShoalError:
    message = "the model let go of the request without sending its last response"
    return ShoalError(message, Code.INTERNAL)
