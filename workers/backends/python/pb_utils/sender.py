"""The response sender, through which a model answers a request without returning a response."""

import threading
from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.workers.backends.interface import Response, Stream
from shoal.workers.backends.python.pb_utils.errors import TritonModelException, wrong_type
from shoal.workers.backends.python.pb_utils.response import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceResponse,
    to_result,
)
from shoal.workers.backends.python.pb_utils.runtime import on_overlapping_loop, runtime


class InferenceResponseSender:
    """Sends one response, or any number if the model is decoupled.

    It may be used from any thread, and after `execute` has returned.
    """

    def __init__(self, stream: Stream, check: Callable[[Response], ShoalError | None]) -> None:
        """`check` returns the error to send in place of a response, or None if it may go."""
        self._stream = stream
        self._check_response = check
        self._lock = threading.Lock()
        self._has_responded = False
        self._closed_reason: str | None = None  # Set once nothing more may be sent.

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if response is not None and not isinstance(response, InferenceResponse):
            raise wrong_type("response", "an InferenceResponse", response)
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException(f"{flags!r} is not a flag that a response can have")
        with self._lock:
            self._check_may_send(response is not None, bool(flags))
            self._has_responded |= response is not None
            if flags:
                self._closed_reason = "its last response has been sent"
        result = None if response is None else to_result(response)
        final = bool(flags) or not runtime.decoupled
        if isinstance(result, Response) and (refusal := self._check_response(result)):
            result, final = refusal, True
        try:
            self._stream.send(result, final, not on_overlapping_loop())
        except ShoalError as error:
            raise TritonModelException(error.message) from None

    def is_cancelled(self) -> bool:
        return self._stream.cancelled

    def _check_may_send(self, has_response: bool, final: bool) -> None:
        if self._closed_reason is not None:
            raise TritonModelException(
                f"nothing more can be sent for the request: {self._closed_reason}"
            )
        if not has_response and not final:
            raise TritonModelException("send needs a response, or the flag that ends the request")
        if not runtime.decoupled and has_response == self._has_responded:
            raise TritonModelException("a model that is not decoupled sends exactly one response")

    def _close(self, reason: str) -> None:
        self._closed_reason = reason

    def _finish(self, result: Response | ShoalError) -> None:
        self._stream.send(result, final=True, may_wait=False)

    def __del__(self) -> None:
        self._stream.abandon()
