"""The flow for any ensemble: one with streams, `max_inflight_requests` or a sequence to keep."""

from collections.abc import Collection
from typing import Final

from shoal.errors import ShoalError
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import Parameter, Reply, TensorRef
from shoal.scheduler.core.ensembles import nodes, tensors
from shoal.scheduler.core.ensembles.binding import StepBinding
from shoal.scheduler.core.ensembles.flow import Flow, FlowContext, missing_output
from shoal.scheduler.core.ensembles.nodes import EdgeTensors, Node, StepRun
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.reply_sender import CANCELLED
from shoal.scheduler.core.routing.generation import RouteTarget
from shoal.scheduler.core.sequences.step_order import OrderedRequest

_JAMMED: Final = (
    "two streams that are paired up have drifted too far apart; a step that reads both needs "
    "one response of each"
)


class GraphFlow(Flow):
    def __init__(
        self, job: Job, binding: StepBinding, shared: FlowContext, origin: RouteTarget | None
    ) -> None:
        """`origin` is the ensemble with this binding, if the request must keep its order."""
        super().__init__(job, binding, shared, keeps_tensors=True)
        self._ordered = OrderedRequest(shared.step_order, job, origin, self) if origin else None
        self._held_back: list[int] = []  # The steps that wait for earlier requests.
        self._runs: dict[Job, StepRun] = {}
        request, *self._nodes = nodes.build(binding, job, self._ledger)
        if self._ordered is not None:
            needed = [node.plan.step for node in self._nodes[:-1]]
            shared.step_order.join(self._ordered, needed)
        self._ledger.hold(job.infer.inputs)
        inputs = tensors.from_request(job.infer.inputs, shared.spec)
        request.pass_on(EdgeTensors(inputs, shared.spec.max_batch_size > 0))
        self._ledger.release(job.infer.inputs)

    @property
    def steps(self) -> Collection[Job]:
        return self._runs

    @property
    def earlier_requests(self) -> list[Job]:
        ordered = self._ordered
        return (
            [job for step in self._held_back for job in ordered.ahead_of(step)] if ordered else []
        )

    def deliver(self, job: Job, reply: Reply) -> None:
        run = self._runs[job]
        if reply.final:
            del self._runs[job]
        else:
            run.unread_bytes += cost_bytes(reply)
        # A stream that waits for its reader must not keep others from the step.
        if self._shared.slots and (reply.final or run.unread_bytes >= WINDOW_BYTES):
            self._shared.slots[run.node.plan.step].give_back(job)
        if run.wanted:
            self._ledger.hold(reply.outputs)
            run.replies.append(reply)
            if not run.node.plan.streamed:  # A stream is bounded by its credit.
                self._count_kept(job, reply)
            self._timers.wake(self)
        else:
            self._ledger.discard(reply.outputs)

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
        waited, self.awaited_slots, self._held_back = self.awaited_slots, [], []
        for node in self._nodes:
            if node.running and (failure := node.collect()):
                self._fail(node, failure)
            while (parcels := node.next_inputs()) and self._fire(node, parcels):
                moved = True
            if node.plan.streamed and (node.closed or node.starved):
                moved |= node.close()
            if self._ordered is not None and node.closed:
                self._let_next_follow(self._ordered, node)
        for slots in waited:
            if slots not in self.awaited_slots:
                slots.stop_waiting(self)
        return moved

    def _let_next_follow(self, ordered: OrderedRequest, node: Node) -> None:
        step = node.plan.step
        if step in ordered.places and not (node.running and step in ordered.until_answered):
            ordered.passed(step, self._failure.message if self._failure else None)

    def _jammed(self) -> bool:
        """Whether it waits for nothing but streams that wait for it."""
        waits = self.awaited_slots or self._held_back or self._unread_bytes >= WINDOW_BYTES
        if waits or self._nodes[-1].closed:
            return False
        return all(run.unread_bytes >= WINDOW_BYTES for run in self._runs.values())

    def _fire(self, node: Node, parcels: list[EdgeTensors]) -> bool:
        target = node.target
        try:
            fired = self._run(node, target, parcels) if target else self._respond(node, parcels)
        except ShoalError as error:
            self._fail(node, Failure.of(error))
            return True
        if fired:
            node.fired()
        return fired

    def _run(self, node: Node, target: RouteTarget, parcels: list[EdgeTensors]) -> bool:
        generation, step, slots = target.generation, node.plan.step, self._shared.slots
        if self._ordered is not None and self._ordered.ahead_of(step):
            self._held_back.append(step)
            return False
        inputs = []
        for parcel in parcels:
            inputs += tensors.for_step(parcel.tensors, parcel.batched, generation)
        job = self._step_job(node.plan, target, inputs)
        if slots and not slots[step].take(self, job):
            self.awaited_slots.append(slots[step])
            return False
        self._runs[job] = node.start(job)
        if not node.plan.streamed:
            self._count_sent(job)
        target.submit(job)
        return True

    def _respond(self, node: Node, parcels: list[EdgeTensors]) -> bool:
        if self._unread_bytes >= WINDOW_BYTES:
            return False
        outputs: list[TensorRef] = []
        parameters: dict[str, Parameter] = {}
        for edge, parcel in zip(node.edges, parcels, strict=True):
            if len(parcel.tensors) < len(edge.names) and not node.plan.streamed:
                raise missing_output(parcel.tensors, edge.names)
            outputs += tensors.for_response(parcel.tensors, parcel.batched, self._shared.spec)
            parameters |= parcel.parameters or {}
        if len(parcels) > 1:
            tensors.sort_as_declared(outputs, self._shared.spec)
        if node.plan.streamed:
            reply = self._reply(outputs, parameters, final=False)
            self._unread_bytes += cost_bytes(reply)
            if not self.job.timed:
                self._shared.sender.count_first_response(self.job)
            self.job.client.deliver(self.job, reply)
        else:
            self._finish(outputs, parameters)
        return True

    def _fail(self, node: Node, failure: Failure) -> None:
        self._blame(node.plan, node.target, failure)
        if node.plan.streamed:  # What it passed on before still reaches the client, and then this.
            node.stop()
        else:
            self._finish([], None)

    def _let_go(self) -> None:
        for node in self._nodes:
            if node.running or not node.closed or node.plan.streamed:
                node.stop()
            node.consumers.clear()  # Breaks the cycles, so that no collection is needed.
        for slots in self._shared.slots or ():
            slots.stop_waiting(self)
        if (ordered := self._ordered) is not None:
            self._ordered = None
            reason = self._failure.message if self._failure else "its ensemble had no use for it"
            for step in list(ordered.places):
                ordered.passed(step, reason)
