"""Calls a Python model's methods at the right moments."""

import json
from collections.abc import Sequence
from functools import cached_property
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from shoal.config.errors import Code, ShoalError
from shoal.config.model import Config, ModelSpec
from shoal.workers.backends.interface import Backend, Context, Request, Response
from shoal.workers.backends.python.loading import import_model_class, locating_errors
from shoal.workers.pb_utils import ModelConfig
from shoal.workers.pb_utils.exchange import Lender, collect_responses

if TYPE_CHECKING:
    from shoal.workers.backends.python.event_loop import EventLoopThread


class PythonBackend(Backend):
    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        filename = config.get("default_model_filename") or "model.py"
        self._model_class = import_model_class(context, filename)
        self._model: Any = None
        self._lender = Lender()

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
        args = {
            "model_config": spec.config_json,
            "model_instance_kind": context.instance.kind,
            "model_instance_name": context.instance.name,
            "model_instance_device_id": "0",  # A worker sees one device at most.
            "model_repository": str(context.directory),
            "model_version": str(context.version),
            "model_name": context.model,
        }
        with locating_errors(context):
            model = self._model_class()
            if hasattr(model, "initialize"):
                model.initialize(args)
        self._model = model

    def execute(self, requests: Sequence[Request]) -> list[Response | ShoalError]:
        returned = self._model.execute(self._lender.lend(requests))
        if isinstance(returned, CoroutineType):
            returned = self._event_loop.run(returned)
        return collect_responses(returned, len(requests))

    def release_inputs(self) -> None:
        self._lender.recall()

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    @cached_property
    def _event_loop(self) -> "EventLoopThread":
        # Imported late: asyncio would cost every other worker several megabytes.
        from shoal.workers.backends.python.event_loop import EventLoopThread

        return EventLoopThread()
