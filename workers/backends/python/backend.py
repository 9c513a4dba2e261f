"""Calls a Python model's methods at the right moments."""

import json
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from shoal.config.errors import Code, ShoalError
from shoal.config.model import Config, ModelSpec
from shoal.config.scheduling import BatchInput
from shoal.workers.backends.batch_inputs import with_shares
from shoal.workers.backends.interface import Backend, Context, Request, Result
from shoal.workers.backends.python.loading import import_model_class, locating_errors
from shoal.workers.failures import as_failure
from shoal.workers.origin import origin
from shoal.workers.pb_utils import ModelConfig
from shoal.workers.pb_utils.exchange import (
    Lender,
    ServedRequest,
    collect_responses,
    fail_unanswered,
)
from shoal.workers.pb_utils.runtime import runtime

if TYPE_CHECKING:
    from shoal.workers.backends.python.event_loop import EventLoopThread


class PythonBackend(Backend):
    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        runtime.host = context.host
        filename = config.get("default_model_filename") or "model.py"
        self._model_class = import_model_class(context, filename)
        self._model: Any = None
        self._lender = Lender()
        self._batch_inputs: Sequence[BatchInput] = ()
        self._loop: EventLoopThread | None = None
        self._starting_loop = threading.Lock()

    @property
    def model(self) -> Any:
        """The `TritonPythonModel` object, once it is initialized."""
        return self._model

    def complete(self, config: Config) -> Config:
        if not hasattr(self._model_class, "auto_complete_config"):
            return config
        with locating_errors(self.context):
            completed = self._model_class.auto_complete_config(ModelConfig(json.dumps(config)))
        if not isinstance(completed, ModelConfig):
            raise ShoalError(
                "the model's auto_complete_config must return the ModelConfig that it was given, "
                f"not {type(completed).__name__}",
                Code.INTERNAL,
            )
        return completed.as_dict()

    def initialize(self, spec: ModelSpec) -> None:
        context = self.context
        self._batch_inputs = spec.batch_inputs
        runtime.decoupled = spec.decoupled
        # An iterative model's batch must wait to learn what it reschedules.
        runtime.overlapping = spec.decoupled and not spec.iterative
        args = {
            "model_config": spec.config_json,
            "model_instance_kind": context.instance.kind,
            "model_instance_name": context.instance.name,
            "model_instance_device_id": "0",  # A GPU instance sees only its own GPU.
            "model_repository": str(context.directory),
            "model_version": str(context.version),
            "model_name": context.model,
        }
        with locating_errors(context):
            model = self._model_class()
            if hasattr(model, "initialize"):
                model.initialize(args)
        self._model = model
        self._flush_metrics()

    def execute(self, requests: Sequence[Request]) -> list[Result]:
        if self._batch_inputs:
            requests = self._with_batch_inputs(requests)
        served = self._lender.lend(requests)
        if runtime.decoupled:  # The model may ask for a sender long after the batch has ended.
            for request in served:
                request.get_response_sender()
            origin.set(requests[0].ticket)
        returned = self._model.execute(served.copy())
        if isinstance(returned, CoroutineType):
            loop = self._loop or self._start_loop()
            if runtime.overlapping:
                loop.start(returned, partial(_fail_overlapping, served))
                returned = None
            else:
                returned = loop.run(returned)
        return collect_responses(returned, served)

    def readiness_check(self) -> Callable[[], bool] | None:
        return self._is_ready if callable(getattr(self._model, "is_ready", None)) else None

    def release_inputs(self) -> None:
        self._lender.recall()
        self._flush_metrics()  # This is the last call before the batch's responses leave.

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()
        self._flush_metrics()

    def stop_event_loop(self) -> None:
        """For a process that outlives the model."""
        if self._loop is not None:
            self._loop.stop()

    def _with_batch_inputs(self, requests: Sequence[Request]) -> list[Request]:
        inputs = with_shares(self._batch_inputs, [request.inputs for request in requests])
        return [replace(one, inputs=its) for one, its in zip(requests, inputs, strict=True)]

    def _flush_metrics(self) -> None:
        if (host := self.context.host) is not None:
            host.meters.flush()

    def _is_ready(self) -> bool:
        try:
            ready = self._model.is_ready()
            if isinstance(ready, CoroutineType):
                ready = self._start_loop().run(ready)
        except SystemExit as error:  # It would end only this thread, and never be answered.
            raise ShoalError(f"its is_ready raised {error!r}") from None
        if not isinstance(ready, bool | np.bool_):
            raise ShoalError(f"its is_ready returned {type(ready).__name__}, and not a bool")
        return bool(ready)

    def _start_loop(self) -> "EventLoopThread":
        # Imported late: asyncio would cost every other worker several megabytes.
        from shoal.workers.backends.python.event_loop import EventLoopThread

        with self._starting_loop:  # `is_ready` and `execute` may both want it first.
            if self._loop is None:
                self._loop = EventLoopThread()
                runtime.loop_thread = self._loop.thread
            return self._loop


def _fail_overlapping(requests: list[ServedRequest], error: Exception) -> None:
    fail_unanswered(requests, as_failure(error).as_error())
