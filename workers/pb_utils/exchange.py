"""Hands a worker's requests to a model, and takes the model's responses back.

A model may write to its inputs and keep them, but they arrive as views of shared memory that is
soon reused. So each input is lent: it is copied when the model first reads it, or when the loan
ends if the model still refers to it. Any other input is never copied. For a large input the
kernel does the copying, and puts it off for as long as it can.

This runs for every request. It uses plain loops, because before Python 3.12 a comprehension costs
a function call, and its constructors skip the checks that the frontend has already made.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Final

from shoal.config.errors import Code, ShoalError
from shoal.ipc.tensors import Array
from shoal.workers.backends.interface import Later, Request, Response, Result
from shoal.workers.pb_utils.copy_on_write import MIN_BYTES, CopyOnWrite
from shoal.workers.pb_utils.errors import TritonModelException
from shoal.workers.pb_utils.request import (
    TRITONSERVER_REQUEST_RELEASE_ALL,
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE,
    InferenceRequest,
)
from shoal.workers.pb_utils.response import InferenceResponse
from shoal.workers.pb_utils.runtime import asking_host, on_shared_loop, runtime
from shoal.workers.pb_utils.sender import InferenceResponseSender
from shoal.workers.pb_utils.tensor import Tensor

# NumPy lets other threads run while it copies. The lock gives threads that read one input the same
# copy, and keeps a loan from ending halfway through a copy that a model's thread is making.
_copying: Final = threading.RLock()
_opening: Final = threading.Lock()


class _LentTensor(Tensor):
    __slots__ = ("__weakref__", "_is_view", "_pages")

    def __init__(self, name: str, view: Array, pages: CopyOnWrite) -> None:
        self._name = name
        self._array = view
        self._is_view = True
        self._pages = pages

    def as_numpy(self) -> Array:
        with _copying:
            if self._is_view:
                view = self._array
                self._array = view.copy() if view.nbytes < MIN_BYTES else self._pages.private(view)
                self._is_view = False
        return self._array

    _on_host = as_numpy


class ServedRequest(InferenceRequest):
    __slots__ = ("_rescheduled", "_sender", "_ticket")

    def __init__(self, request: Request, inputs: dict[str, Tensor]) -> None:
        # Field by field: a model that kept `request` itself would keep its views.
        self._inputs = inputs
        self._output_names = request.outputs
        self._id = request.id
        self._correlation_id = request.correlation_id
        self._flags = request.flags
        self._timeout_us = request.timeout_us
        self._parameters = request.parameters
        self._ticket = request.ticket
        self._trace = request.trace
        self._sender: InferenceResponseSender | None = None
        self._rescheduled = False

    def is_cancelled(self) -> bool:
        if self._sender is not None:
            return self._sender.is_cancelled()
        return runtime.host is not None and runtime.host.is_cancelled(self._ticket)

    def set_release_flags(self, flags: int) -> None:
        if flags not in (TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE):
            raise TritonModelException(f"{flags!r} is not a release flag")
        if flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE and on_shared_loop():
            raise TritonModelException(
                "a decoupled model's async execute can reschedule only with "
                "sequence_batching { iterative_sequence: true }"
            )
        self._rescheduled = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    def get_response_sender(self) -> InferenceResponseSender:
        with _opening:  # There must be only one, since dropping it abandons the request.
            if self._sender is None:
                with asking_host() as host:
                    self._sender = InferenceResponseSender(host.stream(self._ticket))
            return self._sender


class Lender:
    """Lends inputs to a model, and remembers them until they are recalled."""

    def __init__(self) -> None:
        self._lent: list[_LentTensor] = []
        self._pages = CopyOnWrite()

    def lend(self, requests: Sequence[Request]) -> list[ServedRequest]:
        served: list[ServedRequest] = []
        for request in requests:
            inputs: dict[str, Tensor] = {}
            for name, view in request.inputs.items():
                inputs[name] = tensor = _LentTensor(name, view, self._pages)
                self._lent.append(tensor)
            served.append(ServedRequest(request, inputs))
        return served

    def recall(self) -> None:
        """End every loan. Afterwards nothing that the model can reach is in shared memory."""
        unread = []
        while self._lent:  # Whatever outlives this, the model still refers to.
            if self._lent[-1]._is_view:
                unread.append(weakref.ref(self._lent[-1]))
            del self._lent[-1]
        for reference in unread:
            if (kept := reference()) is not None:
                kept.as_numpy()
        if self._pages.loans:
            self._pages.settle()


def collect_responses(returned: object, requests: list[ServedRequest]) -> list[Result]:
    """Unpack what `execute` returned. None leaves a request to its sender."""
    if returned is None:
        returned = [None] * len(requests)
    if not isinstance(returned, list):
        raise _bad_return(f"a list of InferenceResponse, not {type(returned).__name__}")
    if runtime.decoupled:
        if any(response is not None for response in returned):
            raise _bad_return("None, since it is decoupled and answers through response senders")
        returned = [None] * len(requests)
    if len(returned) != len(requests):
        counts = f"{len(returned)} for {len(requests)}"
        raise _bad_return(f"one response for each request, but gave {counts}")
    results: list[Result] = []
    for response in returned:
        request = requests[len(results)]
        if response is None:
            results.append(_later(request))
        elif not isinstance(response, InferenceResponse):
            found = type(response).__name__
            results.append(_bad_return(f"an InferenceResponse for each request, not {found}"))
        elif request._rescheduled:
            results.append(_bad_return("None for a request that it reschedules"))
        elif (error := response._error) is not None:
            results.append(ShoalError(error.message(), error.code()))
        else:
            outputs = {}
            for tensor in response._tensors:
                outputs[tensor._name] = tensor._array  # An unread input is passed on uncopied.
            results.append(Response(outputs, response._parameters))
    return results


def fail_unanswered(requests: list[ServedRequest], error: ShoalError) -> None:
    for request in requests:
        request.get_response_sender()._fail(error)


def _later(request: ServedRequest) -> Later:
    if request._rescheduled:
        if request._sender is not None:
            request._sender._closed = "it was rescheduled; ask it for its sender again"
        return Later.RESCHEDULED
    request.get_response_sender()  # If the model keeps neither, dropping this one fails it.
    return Later.STREAMED


def _bad_return(expected: str) -> ShoalError:
    return ShoalError(f"the model's execute must return {expected}", Code.INTERNAL)
