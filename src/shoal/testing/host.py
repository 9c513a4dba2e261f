"""The `Host` that takes the server's place around a model under test."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import NoReturn

from shoal.errors import Code, ShoalError
from shoal.ipc.messages.workers import UpdateMetrics
from shoal.ipc.reports.metrics import Family
from shoal.ipc.shm.tensors import Array
from shoal.scheduler.core.custom_metrics import CustomMetrics
from shoal.testing.sandbox import ModuleSandbox
from shoal.testing.tensors import Inputs, Outputs
from shoal.workers.backends import Request, Response, Stream
from shoal.workers.execution.local_inputs import as_received
from shoal.workers.host.local_streams import FIRST_NOT_READY_TICKET, DroppedStream, LocalStream
from shoal.workers.meters import Meters

# A function that answers in place of a model that the model under test calls.
StandIn = Callable[[dict[str, Array]], Inputs | Iterable[Inputs | ShoalError]]


class LocalHost:
    """Implements `shoal.workers.backends.Host`. A call runs on the thread that makes it."""

    def __init__(self, stand_ins: Mapping[str, StandIn], sandbox: ModuleSandbox) -> None:
        self.streams: dict[int, LocalStream] = {}
        self.metrics = _LocalMetrics()
        self.meters = Meters(self.metrics, self.metrics.declare)
        self._stand_ins = stand_ins
        self._sandbox = sandbox
        self._unloaded: set[str] = set()

    def stream(self, ticket: int) -> Stream:
        if ticket <= FIRST_NOT_READY_TICKET:
            return DroppedStream()
        if ticket not in self.streams:
            raise ShoalError("the request has already been answered", Code.INTERNAL)
        return self.streams[ticket]

    def is_cancelled(self, ticket: int) -> bool:
        return False

    def call(
        self, model: str, version: int | None, request: Request, streaming: bool, blocking: bool
    ) -> "_LocalCall":
        inputs = {name: as_received(array) for name, array in request.inputs.items()}
        try:
            if not self.is_model_ready(model, version):
                raise _no_stand_in(model)
            answer = self._stand_ins[model](inputs)
        except ShoalError as error:
            return _LocalCall(iter([error]))
        finally:
            self._sandbox.enter()  # The stand-in may have run another model.
        if isinstance(answer, Mapping):
            return _LocalCall(iter([_response(answer, request)]))
        if streaming:
            return _LocalCall(_responses(answer, request))
        refusal = ShoalError(f"model {model!r} is decoupled: call it with decoupled=True")
        return _LocalCall(iter([refusal]))

    def load_model(self, name: str, config_json: str, files: dict[str, bytes]) -> None:
        if name not in self._stand_ins:
            raise _no_stand_in(name)
        self._unloaded.discard(name)

    def unload_model(self, name: str, dependents: bool) -> None:
        self._unloaded.add(name)

    def resign(self, reason: str) -> NoReturn:
        raise ShoalError(reason, Code.INTERNAL)

    def is_model_ready(self, name: str, version: int | None) -> bool:
        return name in self._stand_ins and name not in self._unloaded


class _LocalMetrics:
    """A `MetricsSink` that passes updates straight to the scheduler's own registry."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.registry = CustomMetrics()

    def send(self, message: UpdateMetrics) -> None:
        self.registry.update(message.updates)

    def declare(self, family: Family) -> Family:
        with self.lock:
            return self.registry.declare("", 1, family)


class _LocalCall:
    """Implements `shoal.workers.backends.Call` over the results of a stand-in."""

    def __init__(self, results: Iterator[Response | ShoalError]) -> None:
        self._results = results

    def next(self) -> Future[Response | ShoalError | None]:
        future: Future[Response | ShoalError | None] = Future()
        future.set_result(next(self._results, None))
        return future

    def cancel(self) -> None:
        self._results = iter([ShoalError("the request was cancelled", Code.CANCELLED)])

    def abandon(self) -> None:
        pass  # A stand-in runs only while its results are read, so there is nothing to stop.


def _responses(
    answers: Iterable[Inputs | ShoalError], request: Request
) -> Iterator[Response | ShoalError]:
    try:
        for answer in answers:
            yield answer if isinstance(answer, ShoalError) else _response(answer, request)
    except ShoalError as error:
        yield error
    else:
        # Most decoupled models end with an empty response, so callers must allow for one.
        yield Response({})


def _response(answer: Inputs, request: Request) -> Response:
    wanted = [name for name in answer if name in (request.outputs or answer)]
    parameters = answer.parameters if isinstance(answer, Outputs) else None
    return Response({name: as_received(answer[name]) for name in wanted}, parameters)


def _no_stand_in(model: str) -> ShoalError:
    message = f"model {model!r} is not loaded; give it a stand-in in Model's `calls`"
    return ShoalError(message, Code.NOT_FOUND)
