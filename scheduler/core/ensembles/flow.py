"""One request's way through an ensemble: it sends its steps' requests, and answers its own."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Final

from msgspec import Struct

from shoal.config.model import ModelSpec
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import (
    SEQUENCE_END,
    SEQUENCE_START,
    Infer,
    Parameter,
    Reply,
    RequestDetails,
    TensorRef,
)
from shoal.ipc.reports.models import FailureCause, Refusal
from shoal.scheduler.core.ensembles.binding import StepBinding
from shoal.scheduler.core.ensembles.kept_tensors import KeptTensors
from shoal.scheduler.core.ensembles.plan import Names, NodePlan
from shoal.scheduler.core.ensembles.slots import StepSlots
from shoal.scheduler.core.ensembles.tensors import with_unit_axes
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.reply_sender import ReplySender, spent
from shoal.scheduler.core.routing.generation import RouteTarget
from shoal.scheduler.core.sequences.step_order import StepOrder
from shoal.scheduler.core.timers import Timers


def _sequence_parameters(details: RequestDetails) -> dict[str, Parameter]:
    return {
        "sequence_id": details.correlation_id,
        "sequence_start": bool(details.flags & SEQUENCE_START),
        "sequence_end": bool(details.flags & SEQUENCE_END),
    }


_NO_SEQUENCE: Final = _sequence_parameters(RequestDetails())


class FlowContext(Struct):
    """What all of an ensemble's requests have in common."""

    label: str
    spec: ModelSpec
    version: int
    sender: ReplySender
    slots: list[StepSlots] | None  # For each step, under `max_inflight_requests`.
    timers: Timers
    ledger: Ledger
    step_order: StepOrder
    flows: dict["Flow", None]
    kept: KeptTensors


class Flow(ABC):
    """Replies and cancels only wake it: it acts in `advance`, when no caller is half done."""

    instance_name = None

    def __init__(
        self, job: Job, binding: StepBinding, shared: FlowContext, keeps_tensors: bool
    ) -> None:
        self.awaited_slots: list[StepSlots] = []
        self._keeps_tensors = keeps_tensors
        if keeps_tensors:
            shared.kept.add(self, job.infer.size_bytes)
        self.label = shared.label
        self.job = job
        self._binding = binding
        self._shared = shared
        self._timers = shared.timers
        self._ledger = shared.ledger
        self._failure: Failure | None = None
        self._unread_bytes = 0
        binding.acquire()
        shared.flows[self] = None
        job.runner = self
        self._timers.wake(self)

    @property
    @abstractmethod
    def steps(self) -> Collection[Job]:
        """The requests that it is waiting for."""

    @property
    def earlier_requests(self) -> list[Job]:
        """Those of its sequence that one of its steps is waiting for."""
        return []

    @abstractmethod
    def deliver(self, job: Job, reply: Reply) -> None: ...

    @abstractmethod
    def advance(self, now_ns: int) -> None: ...

    @abstractmethod
    def _let_go(self) -> None:
        """Release every tensor, and cancel every step."""

    def cancel(self, job: Job) -> None:
        self._timers.wake(self)

    def credit(self, job: Job, size_bytes: int) -> None:
        self._unread_bytes -= size_bytes
        self._timers.wake(self)

    def abort(self, failure: Failure) -> None:
        self._failure = failure
        self._finish([], None)

    def _step_job(self, plan: NodePlan, target: RouteTarget, inputs: list[TensorRef]) -> Job:
        """Raises `ShoalError` if the inputs do not suit the step's model."""
        generation = target.generation
        try:
            rows = generation.checker.check_inputs(inputs)
        except ShoalError:
            inputs = with_unit_axes(inputs, generation)
            rows = generation.checker.check_inputs(inputs)
        size_bytes = 0
        for tensor in inputs:
            size_bytes += tensor.size_bytes
        details = self.job.infer.details
        pinned = self._shared.spec.steps[plan.step].version is not None
        infer = Infer(0, generation.id, rows, size_bytes, inputs, plan.outputs, details, pinned)
        if self._binding.hashes_outputs[plan.step] or self.job.infer.hashes_outputs:
            infer.hashes_outputs = True
        return self.job.child(infer, self, self._timers.now_ns)

    def _count_sent(self, step: Job) -> None:
        """Until the step is answered, its own queue counts its inputs."""
        self._shared.kept.add(self, -step.infer.size_bytes)

    def _count_kept(self, step: Job, reply: Reply) -> None:
        size_bytes = step.infer.size_bytes + sum([tensor.size_bytes for tensor in reply.outputs])
        self._shared.kept.add(self, size_bytes)

    def _reply(
        self, outputs: list[TensorRef], parameters: dict[str, Parameter], final: bool
    ) -> Reply:
        """As in Triton, every response of an ensemble names its request's sequence."""
        infer, sequence = self.job.infer, _NO_SEQUENCE
        if details := infer.details:
            sequence = _sequence_parameters(details)
        parameters = parameters | sequence if parameters else sequence
        return Reply(infer.id, outputs, self._shared.version, None, parameters, final)

    def _blame(self, plan: NodePlan, target: RouteTarget | None, failure: Failure) -> None:
        where = self.label
        if target is not None:
            where += f", step {plan.step + 1} ({target.generation.label})"
        self._failure = self._failure or Failure(f"{where}: {failure.message}", failure.code)

    def _finish(self, outputs: list[TensorRef], parameters: dict[str, Parameter] | None) -> None:
        job, shared = self.job, self._shared
        if job.answered:
            return
        if self._failure is None:
            times = spent(self._timers.now_ns - job.arrived_ns)
            if parameters is None:  # It only ends a stream.
                reply = Reply(job.infer.id, [], shared.version)
            else:
                reply = self._reply(outputs, parameters, final=True)
            shared.sender.finish(job, reply, job.arrived_ns, times)
            shared.sender.count_batch(job.infer.rows, times)
        else:
            refused = self._failure.code is Code.UNAVAILABLE
            shared.sender.fail(
                job, self._failure, Refusal.STEP if refused else FailureCause.BACKEND
            )
        self._let_go()
        job.runner = None
        del shared.flows[self]
        if self._keeps_tensors:
            shared.kept.remove(self)
        self._binding.release()


def missing_output(given: list[TensorRef], names: Names) -> ShoalError:
    present = {tensor.name for tensor in given}
    missing = next(name for _, name in names if name not in present)
    return ShoalError(f"no step returned output {missing!r}", Code.INTERNAL)
