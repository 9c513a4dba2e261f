"""`Model`, which loads a model as a worker would, but into the test's own process."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Self

from shoal.config.model import ENSEMBLE, BrokenModel, Config, ModelSource
from shoal.config.pbtxt.diagnostics import explain
from shoal.config.placement.assign import place_without_server
from shoal.config.repository.model_files import present_filenames
from shoal.config.repository.source import read_source
from shoal.config.server.settings import Settings
from shoal.errors import Code, ConfigError, ShoalError
from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START
from shoal.ipc.messages.workers import LoadInstance
from shoal.ipc.shm.tensors import Array
from shoal.scheduler.core.sequences.flags import SequenceId
from shoal.testing.batches import run_in_batches
from shoal.testing.host import LocalHost, StandIn
from shoal.testing.sandbox import ModuleSandbox
from shoal.testing.sequences import OpenSequences
from shoal.testing.tensors import Inputs, Outputs, to_request
from shoal.workers.backends import Request
from shoal.workers.backends.interface import Parameter
from shoal.workers.backends.python import PythonBackend
from shoal.workers.execution.adapter import BatchAdapter
from shoal.workers.execution.local_batch import LocalRequest, run_locally
from shoal.workers.execution.warmup import warm_up
from shoal.workers.loading import load_model

Parameters = Mapping[str, Parameter]


class Model:
    """One instance of the model in `directory`. Close it, or use it in a `with` statement.

    `version` defaults to the highest that would be served. `calls` has a function for each model
    that this one calls, which takes inputs and returns outputs, or several sets of outputs for a
    decoupled model. `timeout_s` is the wait for a request's last response once `execute` has
    returned.

    The instance is on the CPU, whatever `instance_group` asks for, unless the backend is TensorRT.

    An error that a client would get is a `ShoalError`. An exception from `execute` reaches the test
    unchanged.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        version: int | None = None,
        calls: Mapping[str, StandIn] | None = None,
        timeout_s: float = 30,
    ) -> None:
        folder = Path(os.path.normpath(Path(directory).absolute()))
        source = _read(folder)
        if version is None:
            version = max(source.fingerprints)
        source = place_without_server(
            source, present_filenames(source.config, folder / str(version))[0]
        )
        load = LoadInstance(source, version, source.instances[0])
        self._sandbox = ModuleSandbox(folder / str(load.version), folder)
        self._host = LocalHost({} if calls is None else calls, self._sandbox)
        self._timeout_s = timeout_s
        self._tickets = count(1)
        self._closed = False
        self._sandbox.enter()
        try:
            self._backend, self._spec = load_model(load, Settings(), self._host)
            self._adapter = BatchAdapter(self._spec, self._backend.context.directory)
            warm_up(self._backend, self._spec, self._adapter, self._host.streams)
        except BaseException as error:
            self._sandbox.leave()
            if isinstance(error, ConfigError):
                raise ShoalError(explain(error, source.origin)) from None
            raise
        self._sequences = OpenSequences(self._spec)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def config(self) -> Config:
        """The configuration, with defaults and after auto-completion."""
        config: Config = json.loads(self._spec.config_json)
        return config

    @property
    def instance(self) -> Any:
        """A Python model's `TritonPythonModel` object, to inspect or to patch."""
        if not isinstance(self._backend, PythonBackend):
            raise ShoalError(f"model {self._spec.name!r} is not a Python model")
        return self._backend.model

    def infer(
        self,
        inputs: Inputs,
        outputs: Sequence[str] = (),
        *,
        parameters: Parameters | None = None,
        request_id: str = "",
        sequence_id: SequenceId = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> Outputs:
        """Run one request, and return its outputs or raise its error."""
        self._refuse_decoupled()
        (result,) = self.stream(
            inputs,
            outputs,
            parameters=parameters,
            request_id=request_id,
            sequence_id=sequence_id,
            sequence_start=sequence_start,
            sequence_end=sequence_end,
        )
        if isinstance(result, ShoalError):
            raise result
        return result

    def infer_batch(
        self,
        batch: Sequence[Inputs],
        *,
        sequence_ids: Sequence[SequenceId] = (),
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> list[Outputs | ShoalError]:
        """Run requests that arrive together, and return the outputs or the error of each.

        They form the batches that a server would form. So they share a call of `execute` only if
        the model has `dynamic_batching` or `sequence_batching`, and their shapes allow it.
        `sequence_ids` has an id for each request, and the two flags apply to all of them.
        """
        self._refuse_decoupled()
        requests = [to_request(self._spec, inputs, ()) for inputs in batch]
        for request, sequence_id in zip(requests, sequence_ids or [0] * len(batch), strict=True):
            request.correlation_id = sequence_id
            request.flags = _flags(sequence_start, sequence_end)
        return [result for (result,) in self._run(requests)]

    def stream(
        self,
        inputs: Inputs,
        outputs: Sequence[str] = (),
        *,
        parameters: Parameters | None = None,
        request_id: str = "",
        sequence_id: SequenceId = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> list[Outputs | ShoalError]:
        """Run one request to its end, and return all of its responses."""
        request = to_request(self._spec, inputs, outputs)
        request.id, request.parameters = request_id, dict(parameters or {})
        request.correlation_id, request.flags = sequence_id, _flags(sequence_start, sequence_end)
        return self._run([request])[0]

    def state(self, sequence_id: SequenceId) -> dict[str, Array]:
        """The implicit state that an open sequence's responses have set, by input name."""
        return self._sequences.state(sequence_id)

    def is_ready(self) -> bool:
        self._enter()
        check = self._backend.readiness_check()
        return check is None or check()

    def metrics(self) -> dict[str, float]:
        """The custom metrics, keyed as on `/metrics`: for example, `words_total{lang="en"}`."""
        # Imported late, so that prometheus_client does not hide a model's own module of that name.
        from shoal.frontend.metrics.text import samples

        self._host.meters.flush()
        families = self._host.metrics.registry.snapshot()
        return dict(sample for family in families for sample in samples(family))

    def close(self) -> None:
        """Call `finalize`, and take the model's modules out of the process."""
        if self._closed:
            return
        self._enter()
        self._closed = True
        try:
            self._backend.finalize()
        finally:
            if isinstance(self._backend, PythonBackend):
                self._backend.stop_event_loop()
            self._sandbox.leave()

    def _enter(self) -> None:
        if self._closed:
            raise ShoalError(f"model {self._spec.name!r} has been closed", Code.UNAVAILABLE)
        self._sandbox.enter()

    def _refuse_decoupled(self) -> None:
        if self._spec.decoupled:
            message = f"model {self._spec.name!r} is decoupled: use stream()"
            raise ShoalError(message, Code.UNSUPPORTED)

    def _run(self, requests: list[Request]) -> list[list[Outputs | ShoalError]]:
        self._enter()
        for request in requests:
            request.ticket = next(self._tickets)
        admitted = self._sequences.admit(requests)
        return run_in_batches(self._spec, admitted, self._execute, self._tickets)

    def _execute(self, batch: Sequence[LocalRequest]) -> list[LocalRequest]:
        return run_locally(self._backend, self._adapter, self._host.streams, batch, self._timeout_s)


def _flags(start: bool, end: bool) -> int:
    return (SEQUENCE_START if start else 0) | (SEQUENCE_END if end else 0)


def _read(folder: Path) -> ModelSource:
    source = read_source(folder.name, folder, shown_as=folder)
    if isinstance(source, BrokenModel):
        raise ShoalError(source.reason)
    if source.backend == ENSEMBLE:
        message = f"model {source.name!r} is an ensemble, which needs a server; test its steps"
        raise ShoalError(message, Code.UNSUPPORTED)
    return source
