"""The general flow, which also handles streams, `max_inflight_requests` and sequences."""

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

_STREAMS_STUCK: Final = (
    "two streams that are paired up have drifted too far apart; a step that reads both needs "
    "one response of each"
)


class GraphFlow(Flow):
    """Builds a graph of `Node`s for its request, and runs each whenever its edges have inputs."""

    def __init__(
        self, job: Job, binding: StepBinding, context: FlowContext, origin: RouteTarget | None
    ) -> None:
        """`origin` is the ensemble with this binding, if the request must keep its order."""
        super().__init__(job, binding, context, keeps_tensors=True)
        # Its places in the lines that keep a sequence in order: see `sequences/step_order.py`.
        self._ordered = OrderedRequest(context.step_order, job, origin, self) if origin else None
        self._held_back: list[int] = []  # The steps that wait for earlier requests of the sequence.
        # The runs of steps that have not had their last reply, by their jobs.
        self._runs: dict[Job, StepRun] = {}
        request, *self._nodes = nodes.build(binding, job, self._ledger)
        if self._ordered is not None:
            needed = [node.plan.step for node in self._nodes[:-1]]
            context.step_order.join(self._ordered, needed)
        self._ledger.hold(job.infer.inputs)
        inputs = tensors.from_request(job.infer.inputs, context.spec)
        request.pass_on(EdgeTensors(inputs, context.spec.max_batch_size > 0))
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
        # A stream that waits for its reader gives up its slot, so that others can use the step.
        if self._context.slots and (reply.final or run.unread_bytes >= WINDOW_BYTES):
            self._context.slots[run.node.plan.step].give_back(job)
        if run.wanted:
            self._ledger.hold(reply.outputs)
            run.replies.append(reply)
            if not run.node.plan.streamed:  # A stream's credit already limits what it keeps.
                self._count_kept(job, reply)
            self._timers.wake(self)
        else:
            self._ledger.discard(reply.outputs)

    def advance(self, now_ns: int) -> None:
        if self.job.cancelled:
            self.abort(CANCELLED)
        response = self._nodes[-1]
        if not response.plan.streamed:
            self._advance_nodes()
            return
        while self._advance_nodes():  # What a consumer takes may let its producer run again.
            pass
        if not self.job.answered and self._streams_are_stuck():
            self._fail(response, Failure(_STREAMS_STUCK))
        if response.closed:
            self._finish([], None)

    def _advance_nodes(self) -> bool:
        """Let each node do what it can, in order. Return whether another pass could do more."""
        moved = False
        waited, self.awaited_slots, self._held_back = self.awaited_slots, [], []
        for node in self._nodes:
            failure = node.collect() if node.running else None
            if failure is not None:
                self._fail(node, failure)
            while inputs := node.next_inputs():
                if not self._start_node(node, inputs):
                    break
                moved = True
            if node.plan.streamed and (node.closed or node.input_has_ended):
                moved |= node.close()
            if self._ordered is not None and node.closed:
                self._let_next_follow(self._ordered, node)
        for slots in waited:
            if slots not in self.awaited_slots:
                slots.stop_waiting(self)
        return moved

    def _let_next_follow(self, ordered: OrderedRequest, node: Node) -> None:
        """A node will send no more jobs. Let the sequence's next request follow at its step."""
        step = node.plan.step
        if step in ordered.places and not (node.running and step in ordered.until_answered):
            ordered.passed(step, self._failure.message if self._failure else None)

    def _streams_are_stuck(self) -> bool:
        """Whether the flow waits only for streams, which all wait for credit from the flow."""
        waits = self.awaited_slots or self._held_back or self._unread_bytes >= WINDOW_BYTES
        if waits or self._nodes[-1].closed:
            return False
        return all(run.unread_bytes >= WINDOW_BYTES for run in self._runs.values())

    def _start_node(self, node: Node, inputs: list[EdgeTensors]) -> bool:
        """Run a step or send a response with these inputs. Return False if the node must wait."""
        target = node.target
        try:
            started = (
                self._run_step(node, target, inputs) if target else self._respond(node, inputs)
            )
        except ShoalError as error:
            self._fail(node, Failure.of(error))
            return True
        if started:
            node.consume_inputs()
        return started

    def _run_step(self, node: Node, target: RouteTarget, inputs: list[EdgeTensors]) -> bool:
        generation, step, slots = target.generation, node.plan.step, self._context.slots
        if self._ordered is not None and self._ordered.ahead_of(step):
            self._held_back.append(step)
            return False
        step_inputs = []
        for given in inputs:
            step_inputs += tensors.for_step(given.tensors, given.batched, generation)
        job = self._step_job(node.plan, target, step_inputs)
        if slots and not slots[step].take(self, job):
            self.awaited_slots.append(slots[step])
            return False
        self._runs[job] = node.start(job)
        if not node.plan.streamed:
            self._count_sent(job)
        target.submit(job)
        return True

    def _respond(self, node: Node, inputs: list[EdgeTensors]) -> bool:
        if self._unread_bytes >= WINDOW_BYTES:
            return False
        outputs: list[TensorRef] = []
        parameters: dict[str, Parameter] = {}
        for edge, given in zip(node.edges, inputs, strict=True):
            if len(given.tensors) < len(edge.names) and not node.plan.streamed:
                raise missing_output(given.tensors, edge.names)
            outputs += tensors.for_response(given.tensors, given.batched, self._context.spec)
            parameters |= given.parameters or {}
        if len(inputs) > 1:
            tensors.sort_as_declared(outputs, self._context.spec)
        if node.plan.streamed:
            reply = self._reply(outputs, parameters, final=False)
            self._unread_bytes += cost_bytes(reply)
            if not self.job.first_response_timed:
                self._context.sender.count_first_response(self.job)
            self.job.client.deliver(self.job, reply)
        else:
            self._finish(outputs, parameters)
        return True

    def _fail(self, node: Node, failure: Failure) -> None:
        self._record_failure(node.plan, node.target, failure)
        if node.plan.streamed:  # The client still gets the earlier responses, and then the failure.
            node.stop()
        else:
            self._finish([], None)

    def _release_all(self) -> None:
        for node in self._nodes:
            if node.running or not node.closed or node.plan.streamed:
                node.stop()
            # Break the reference cycles, which would need the garbage collector.
            node.consumers.clear()
        for slots in self._context.slots or ():
            slots.stop_waiting(self)
        ordered = self._ordered
        if ordered is not None:
            self._ordered = None
            reason = self._failure.message if self._failure else "its ensemble had no use for it"
            for step in list(ordered.places):
                ordered.passed(step, reason)
