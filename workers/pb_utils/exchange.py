"""Hands a worker's requests to a model, and takes the model's responses back.

A model may write to its inputs and keep them, but they arrive as views of shared memory that is
soon reused. So each input is lent: it is copied when the model first reads it, or when the loan
ends if the model still refers to it. Any other input is never copied.

This runs for every request. It uses plain loops, because before Python 3.12 a comprehension costs
a function call, and its constructors skip the checks that the frontend has already made.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Final

from shoal.config.errors import Code, ShoalError
from shoal.ipc.tensors import Array
from shoal.workers.backends.interface import Request, Response
from shoal.workers.pb_utils.request import InferenceRequest
from shoal.workers.pb_utils.response import InferenceResponse
from shoal.workers.pb_utils.tensor import Tensor

# NumPy lets other threads run while it copies. The lock gives threads that read one input the same
# copy, and keeps a loan from ending halfway through a copy that a model's thread is making.
_copying: Final = threading.RLock()


class _LentTensor(Tensor):
    __slots__ = ("__weakref__", "_is_view")

    def __init__(self, name: str, view: Array) -> None:
        self._name = name
        self._array = view
        self._is_view = True

    def as_numpy(self) -> Array:
        with _copying:
            if self._is_view:
                self._array = self._array.copy()
                self._is_view = False
        return self._array


class _ServedRequest(InferenceRequest):
    __slots__ = ()

    def __init__(self, request: Request, inputs: dict[str, Tensor]) -> None:
        # Field by field: a model that kept `request` itself would keep its views.
        self._inputs = inputs
        self._output_names = request.outputs
        self._id = request.id
        self._correlation_id = request.correlation_id
        self._flags = request.flags
        self._timeout_us = request.timeout_us
        self._parameters = request.parameters


class Lender:
    """Lends inputs to a model, and remembers them until they are recalled."""

    def __init__(self) -> None:
        self._lent: list[_LentTensor] = []

    def lend(self, requests: Sequence[Request]) -> list[InferenceRequest]:
        served: list[InferenceRequest] = []
        for request in requests:
            inputs: dict[str, Tensor] = {}
            for name, view in request.inputs.items():
                inputs[name] = tensor = _LentTensor(name, view)
                self._lent.append(tensor)
            served.append(_ServedRequest(request, inputs))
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


def collect_responses(returned: object, count: int) -> list[Response | ShoalError]:
    """Unpack what `execute` returned for a batch of `count` requests."""
    if not isinstance(returned, list):
        raise _bad_return(f"a list of InferenceResponse, not {type(returned).__name__}")
    if len(returned) != count:
        raise _bad_return(f"one response for each request, but gave {len(returned)} for {count}")
    results: list[Response | ShoalError] = []
    for response in returned:
        if not isinstance(response, InferenceResponse):
            found = type(response).__name__
            results.append(_bad_return(f"an InferenceResponse for each request, not {found}"))
        elif (error := response._error) is not None:
            results.append(ShoalError(error.message(), error.code()))
        else:
            outputs = {}
            for tensor in response._tensors:
                outputs[tensor._name] = tensor._array  # An unread input is passed on uncopied.
            results.append(Response(outputs, response._parameters))
    return results


def _bad_return(expected: str) -> ShoalError:
    return ShoalError(f"the model's execute must return {expected}", Code.INTERNAL)
