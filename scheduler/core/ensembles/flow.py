"""One request's way through an ensemble: it sends its steps' requests, and answers its own."""

from typing import Final

from msgspec import Struct

from shoal.config.errors import Code, ShoalError
from shoal.config.model import ModelSpec
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages import Failure, Infer, Parameter, Reply, Tensor
from shoal.ipc.reports import Cause
from shoal.scheduler.core.answers import CANCELLED, Answers, spent
from shoal.scheduler.core.ensembles import nodes, tensors
from shoal.scheduler.core.ensembles.binding import Binding, Target
from shoal.scheduler.core.ensembles.nodes import Firing, Node, Parcel
from shoal.scheduler.core.ensembles.slots import Slots
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services

_JAMMED: Final = (
    "two streams that are paired up have drifted too far apart; a step that reads both needs "
    "one response of each"
)


class Shared(Struct):
    """What all of an ensemble's requests have in common."""

    label: str
    spec: ModelSpec
    version: int
    answers: Answers
    slots: list[Slots] | None  # For each step, under `max_inflight_requests`.
    services: Services
    flows: dict["Flow", None]


class Flow:
    """Replies and cancels only wake it: it acts in `advance`, when no caller is half done."""

    def __init__(self, job: Job, binding: Binding, shared: Shared) -> None:
        self.steps: dict[Job, Firing] = {}  # The requests that it is waiting for.
        self.awaited_slots: list[Slots] = []
        self.label = shared.label
        self.job = job
        self._binding = binding
        self._shared = shared
        self._agenda = shared.services.agenda
        self._ledger = shared.services.ledger
        self._failure: Failure | None = None
        self._unread_bytes = 0
        request, *self._nodes = nodes.build(binding, job.infer.outputs, self._ledger)
        binding.acquire()
        shared.flows[self] = None
        job.runner = self
        self._ledger.hold(job.infer.inputs)
        inputs = tensors.from_request(job.infer.inputs, shared.spec)
        request.pass_on(Parcel(inputs, shared.spec.max_batch_size > 0))
        self._ledger.release(job.infer.inputs)
        self._agenda.wake(self)

    def deliver(self, job: Job, reply: Reply) -> None:
        firing = self.steps[job]
        if reply.final:
            del self.steps[job]
        else:
            firing.unread_bytes += cost_bytes(reply)
        # A stream that waits for its reader must not keep others from the step.
        if self._shared.slots and (reply.final or firing.unread_bytes >= WINDOW_BYTES):
            self._shared.slots[firing.node.plan.step].give_back(job)
        if firing.wanted:
            self._ledger.hold(reply.outputs)
            firing.replies.append(reply)
            self._agenda.wake(self)
        else:
            self._ledger.discard(reply.outputs)

    def cancel(self, job: Job) -> None:
        self._agenda.wake(self)

    def credit(self, job: Job, size_bytes: int) -> None:
        self._unread_bytes -= size_bytes
        self._agenda.wake(self)

    def abort(self, failure: Failure) -> None:
        self._failure = failure
        self._finish([], None)

    def advance(self, now_ns: int) -> None:
        if self.job.cancelled:
            self.abort(CANCELLED)
        response = self._nodes[-1]
        if not response.plan.streamed:
            self._sweep()
            return
        while self._sweep():  # What a consumer takes may let its producer fire again.
            pass
        if not self.job.answered and self._jammed():
            self._fail(response, Failure(_JAMMED))
        if response.closed:
            self._finish([], None)

    def _sweep(self) -> bool:
        """Let each node do what it can. Return whether an earlier one may now be able to."""
        moved = False
        waited, self.awaited_slots = self.awaited_slots, []
        for node in self._nodes:
            if node.running and (failure := node.collect()):
                self._fail(node, failure)
            while (parcels := node.next_parcels()) and self._fire(node, parcels):
                moved = True
            if node.plan.streamed and (node.closed or node.starved):
                moved |= node.close()
        for slots in waited:
            if slots not in self.awaited_slots:
                slots.stop_waiting(self)
        return moved

    def _jammed(self) -> bool:
        """Whether it waits for nothing but streams that wait for it."""
        if self._nodes[-1].closed or self.awaited_slots or self._unread_bytes >= WINDOW_BYTES:
            return False
        return all(firing.unread_bytes >= WINDOW_BYTES for firing in self.steps.values())

    def _fire(self, node: Node, parcels: list[Parcel]) -> bool:
        target = node.target
        try:
            fired = self._run(node, target, parcels) if target else self._respond(node, parcels)
        except ShoalError as error:
            self._fail(node, Failure(error.message, error.code))
            return True
        if fired:
            node.fired()
        return fired

    def _run(self, node: Node, target: Target, parcels: list[Parcel]) -> bool:
        generation, step, slots = target.generation, node.plan.step, self._shared.slots
        inputs = []
        for parcel in parcels:
            inputs += tensors.for_step(parcel.tensors, parcel.batched, generation)
        rows = generation.signature.check_inputs(inputs)
        size_bytes = sum([tensor.size_bytes for tensor in inputs])
        details, pinned = self.job.infer.details, self._shared.spec.steps[step].version is not None
        infer = Infer(
            0, generation.id, rows, size_bytes, inputs, node.plan.outputs, details, pinned
        )
        job = Job(infer, self, self._agenda.now_ns)
        if slots and not slots[step].take(self, job):
            self.awaited_slots.append(slots[step])
            return False
        self.steps[job] = node.start(job)
        target.submit(job)
        return True

    def _respond(self, node: Node, parcels: list[Parcel]) -> bool:
        if self._unread_bytes >= WINDOW_BYTES:
            return False
        outputs: list[Tensor] = []
        parameters: dict[str, Parameter] = {}
        for edge, parcel in zip(node.edges, parcels, strict=True):
            if len(parcel.tensors) < len(edge.names) and not node.plan.streamed:
                given = {tensor.name for tensor in parcel.tensors}
                missing = next(name for _, name in edge.names if name not in given)
                raise ShoalError(f"no step returned output {missing!r}", Code.INTERNAL)
            outputs += tensors.for_response(parcel.tensors, parcel.batched, self._shared.spec)
            parameters |= parcel.parameters or {}
        if len(parcels) > 1:
            tensors.sort_as_asked(outputs, self.job.infer.outputs, self._shared.spec)
        if node.plan.streamed:
            version = self._shared.version
            reply = Reply(self.job.infer.id, outputs, version, None, parameters or None, False)
            self._unread_bytes += cost_bytes(reply)
            self.job.client.deliver(self.job, reply)
        else:
            self._finish(outputs, parameters or None)
        return True

    def _fail(self, node: Node, failure: Failure) -> None:
        where = self.label
        if node.target is not None:
            where += f", step {node.plan.step + 1} ({node.target.generation.label})"
        self._failure = self._failure or Failure(f"{where}: {failure.message}", failure.code)
        if node.plan.streamed:  # What it passed on before still reaches the client, and then this.
            node.stop()
        else:
            self._finish([], None)

    def _finish(self, outputs: list[Tensor], parameters: dict[str, Parameter] | None) -> None:
        job, shared = self.job, self._shared
        if job.answered:
            return
        if self._failure is None:
            times = spent(self._agenda.now_ns - job.arrived_ns)
            reply = Reply(job.infer.id, outputs, shared.version, None, parameters)
            shared.answers.finish(job, reply, job.arrived_ns, times)
            shared.answers.count_batch(job.infer.rows, times)
        else:
            refused = self._failure.code is Code.UNAVAILABLE
            shared.answers.fail(job, self._failure, Cause.REJECTED if refused else Cause.BACKEND)
        for node in self._nodes:
            if node.running or not node.closed or node.plan.streamed:
                node.stop()
            node.consumers.clear()  # Breaks the cycles, so that no collection is needed.
        for slots in shared.slots or ():
            slots.stop_waiting(self)
        job.runner = None
        del shared.flows[self]
        self._binding.release()
