"""The backend for language models, with a subclass for each engine."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Final

from shoal.config.model import Config, ModelSpec
from shoal.config.repository.runtimes import environment_path
from shoal.config.sections.model_options import load_timeout_ns
from shoal.errors import Code, ShoalError
from shoal.workers.backends.interface import Backend, Context, Later, Request, Result
from shoal.workers.backends.llm.engines.interface import Engine
from shoal.workers.backends.llm.engines.tensorrtllm import TensorRtLlmEngine
from shoal.workers.backends.llm.engines.transformers import TransformersEngine
from shoal.workers.backends.llm.engines.vllm import VllmEngine
from shoal.workers.backends.llm.process.program import find_program
from shoal.workers.backends.llm.process.scratch import ScratchFolder
from shoal.workers.backends.llm.process.supervisor import EngineProcess
from shoal.workers.backends.llm.requests.engine_request import EngineRequest
from shoal.workers.backends.llm.requests.openai_format import OpenAiFormat
from shoal.workers.backends.llm.requests.relay import ResponseRelay, TokenMetrics
from shoal.workers.backends.llm.requests.tensors import (
    RequestFormat,
    elements,
    verify_tensors,
    with_tensors,
)
from shoal.workers.backends.llm.requests.triton_format import TritonFormat
from shoal.workers.backends.llm.requests.validation import validate_fields
from shoal.workers.environments.store import make_private

# The worker stops waiting this long before the scheduler's load timeout, because only the worker
# can put the engine's last output in the error.
_LOAD_MARGIN_S: Final = 5.0


class EngineBackend(Backend):
    """Starts an engine in `initialize`, and streams each request through it.

    `execute` only starts its requests and returns, so many can be under way at once.
    """

    inspectable = True
    repeatable = True

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        limit_s = load_timeout_ns(config) / 1e9 or math.inf
        self._deadline_s = monotonic() + limit_s - min(_LOAD_MARGIN_S, limit_s / 2)
        self._engine = self.read_engine(context, config)
        stored = context.files.environment
        self._environment = Path(stored) if stored else environment_path(config, context.directory)

    @staticmethod
    @abstractmethod
    def read_engine(context: Context, config: Config) -> Engine:
        """Read the model's settings for this backend's engine, or raise `ConfigError`."""

    def complete(self, config: Config) -> Config:
        return with_tensors(config)

    def verify(self, spec: ModelSpec) -> None:
        verify_tensors(spec)

    def initialize(self, spec: ModelSpec) -> None:
        context, engine = self.context, self._engine
        if context.host is None or not context.scratch_dir:
            raise ShoalError("an engine runs only in a server", Code.UNSUPPORTED)
        self._host, self._decoupled = context.host, spec.decoupled
        scratch = Path(context.scratch_dir)
        make_private(scratch)
        program = find_program(
            engine.traits.program,
            engine.traits.install_command,
            self._environment,
            context,
            scratch,
        )
        self._folder = ScratchFolder(scratch)
        try:
            launch = engine.launch(program, self._folder.path)
            self._process = EngineProcess(program, launch, self._host)
            self._process.wait_until_healthy(self._deadline_s)
        except Exception:
            self._folder.remove()
            raise
        if engine.traits.names_semaphores:
            self._process.unlink_semaphores()
        metrics = TokenMetrics(self._host.meters, context.model, context.version)
        self._relay = ResponseRelay(self._process, metrics, batched=spec.max_batch_size > 0)

    def execute(self, requests: Sequence[Request]) -> Sequence[Result]:
        # No request has opened a stream yet, so the scheduler can still retry the whole batch.
        self._process.resign_if_lost()
        return [self._start(request) for request in requests]

    def finalize(self) -> None:
        self._process.stop()
        self._folder.remove()

    def _start(self, request: Request) -> Result:
        try:
            request_format = self._request_format(request)
            if request_format.streamed and not self._decoupled:
                raise ShoalError("this model cannot stream: its configuration is not decoupled")
            fields = validate_fields(request_format.fields, self._engine.traits)
            engine_request = EngineRequest(
                fields, self._engine, self._process.address, request_format.streamed
            )
        except ShoalError as error:
            return error
        self._relay.start(request_format, engine_request, self._host.stream(request.ticket))
        return Later.STREAMED

    def _request_format(self, request: Request) -> RequestFormat:
        """Read the request as OpenAI's if it has an `openai_request`, and otherwise as Triton's."""
        if request.rows > 1:
            raise ShoalError("send one prompt in each request; the engine does the batching")
        array = request.inputs.get("openai_request")
        bodies = [] if array is None else elements("openai_request", array)
        return OpenAiFormat(bodies[0], self.context.model) if any(bodies) else TritonFormat(request)


class TensorRtLlmBackend(EngineBackend):
    @staticmethod
    def read_engine(context: Context, config: Config) -> Engine:
        return TensorRtLlmEngine(context, config)


class TransformersBackend(EngineBackend):
    @staticmethod
    def read_engine(context: Context, config: Config) -> Engine:
        return TransformersEngine(context, config)


class VllmBackend(EngineBackend):
    @staticmethod
    def read_engine(context: Context, config: Config) -> Engine:
        return VllmEngine(context, config)
