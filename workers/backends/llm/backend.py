"""The backend that every engine shares."""

import math
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import ClassVar, Final

from shoal.config.model import Config, ModelSpec
from shoal.config.repository.runtimes import environment_path
from shoal.config.sections.model_options import load_timeout_ns
from shoal.errors import Code, ShoalError
from shoal.workers.backends.interface import Backend, Context, Later, Request, Result
from shoal.workers.backends.llm.description import Engine
from shoal.workers.backends.llm.generation import Generation
from shoal.workers.backends.llm.metrics import TokenMetrics
from shoal.workers.backends.llm.openai_form import OpenAiForm
from shoal.workers.backends.llm.parameters import checked
from shoal.workers.backends.llm.process import EngineProcess
from shoal.workers.backends.llm.program import find_program
from shoal.workers.backends.llm.relay import Relay
from shoal.workers.backends.llm.scratch import ScratchFolder
from shoal.workers.backends.llm.tensors import Form, elements, verify_tensors, with_tensors
from shoal.workers.backends.llm.triton_form import TritonForm
from shoal.workers.environments.store import make_private

# The worker gives up this much before the scheduler would, which cannot quote the engine.
_LOAD_MARGIN_S: Final = 5.0


class EngineBackend(Backend):
    inspectable = True
    repeatable = True
    describe: ClassVar[type[Engine]]

    def __init__(self, context: Context, config: Config) -> None:
        super().__init__(context, config)
        limit_s = load_timeout_ns(config) / 1e9 or math.inf
        self._deadline_s = monotonic() + limit_s - min(_LOAD_MARGIN_S, limit_s / 2)
        self._engine = self.describe(context, config)
        stored = context.files.environment
        self._environment = Path(stored) if stored else environment_path(config, context.directory)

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
            engine.program, engine.installation, self._environment, context, scratch
        )
        self._folder = ScratchFolder(scratch)
        try:
            launch = engine.launch(program, self._folder.path)
            self._process = EngineProcess(program, launch, self._host)
            self._process.wait_until_healthy(self._deadline_s)
        except Exception:
            self._folder.remove()
            raise
        if engine.names_semaphores:
            self._process.unlink_semaphores()
        metrics = TokenMetrics(self._host.meters, context.model, context.version)
        self._relay = Relay(self._process, metrics, batched=spec.max_batch_size > 0)

    def execute(self, requests: Sequence[Request]) -> Sequence[Result]:
        self._process.leave_if_lost()  # Before any of them has opened a stream.
        return [self._start(request) for request in requests]

    def finalize(self) -> None:
        self._process.stop()
        self._folder.remove()

    def _start(self, request: Request) -> Result:
        try:
            form = self._form(request)
            if form.streamed and not self._decoupled:
                raise ShoalError("this model cannot stream: its configuration is not decoupled")
            fields = checked(form.fields, self._engine)
            generation = Generation(fields, self._engine, self._process.address, form.streamed)
        except ShoalError as error:
            return error
        self._relay.start(form, generation, self._host.stream(request.ticket))
        return Later.STREAMED

    def _form(self, request: Request) -> Form:
        if request.rows > 1:
            raise ShoalError("send one prompt in each request; the engine does the batching")
        array = request.inputs.get("openai_request")
        bodies = [] if array is None else elements("openai_request", array)
        return OpenAiForm(bodies[0], self.context.model) if any(bodies) else TritonForm(request)
