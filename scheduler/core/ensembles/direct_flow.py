"""The usual flow, in which each step runs exactly once and none waits for a slot.

`GraphFlow` could run these requests too. This needs no queues on its edges, and is kept because it
serves about a third more small requests: see docs/develop/benchmarks.md and bench/ensembles.py.
"""

from collections.abc import Collection

from msgspec import Struct

from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import Parameter, Reply, TensorRef
from shoal.scheduler.core.ensembles import tensors
from shoal.scheduler.core.ensembles.binding import StepBinding
from shoal.scheduler.core.ensembles.flow import Flow, FlowContext, missing_output
from shoal.scheduler.core.ensembles.plan import REQUEST, RESPONSE, NodePlan
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.reply_sender import CANCELLED
from shoal.scheduler.core.routing.generation import RouteTarget


class _Produced(Struct, gc=False):
    """One node's outputs, held until the last node that reads them has been started."""

    tensors: list[TensorRef]
    batched: bool  # Whether the shapes have a batch axis.
    parameters: dict[str, Parameter] | None  # The parameters of the step's response.
    readers: int  # How many nodes have yet to read the tensors.


class DirectFlow(Flow):
    """Keeps each step's outputs, and starts every node whose producers have all answered."""

    def __init__(
        self, job: Job, binding: StepBinding, context: FlowContext, plan: list[NodePlan]
    ) -> None:
        # In a plain chain, each step's own queue counts all that the request holds.
        super().__init__(job, binding, context, keeps_tensors=plan[-1].joins)
        self._running: dict[Job, tuple[NodePlan, RouteTarget]] = {}
        self._unstarted = plan  # The nodes that have not been started, producers first.
        inputs = tensors.from_request(job.infer.inputs, context.spec)
        self._ledger.hold(inputs)
        readers = 0
        for node in plan:
            readers += node.reads_request
        # The outputs that some node has yet to read, by the step that gave them.
        self._produced = {
            REQUEST: _Produced(inputs, context.spec.max_batch_size > 0, None, readers)
        }

    @property
    def steps(self) -> Collection[Job]:
        return self._running

    def deliver(self, job: Job, reply: Reply) -> None:
        plan, target = self._running.pop(job)
        if self.job.answered:
            self._ledger.discard(reply.outputs)
            return
        if reply.failure is None:
            self._ledger.hold(reply.outputs)
            produced = _Produced(reply.outputs, target.batched, reply.parameters, plan.readers)
            self._produced[plan.step] = produced
            if self._keeps_tensors:
                self._count_kept(job, reply)
        else:
            self._record_failure(plan, target, reply.failure)
        self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        if self.job.cancelled:
            self.abort(CANCELLED)
        unstarted, self._unstarted = self._unstarted, []
        for plan in unstarted:
            if self._failure is not None:
                break
            for edge in plan.edges:
                if edge.producer not in self._produced:
                    self._unstarted.append(plan)
                    break
            else:
                self._start_node(plan)
        if self._failure is not None:
            self._finish([], None)

    def _start_node(self, plan: NodePlan) -> None:
        """Run a step whose inputs all exist, or answer the request if this is the last node."""
        target = (
            None
            if plan.step == RESPONSE
            else self._binding.choose(plan.step, self.job.traffic_number)
        )
        try:
            if target is None:
                self._respond(plan)
            else:
                self._run_step(plan, target)
        except ShoalError as error:
            self._record_failure(plan, target, Failure.of(error))

    def _run_step(self, plan: NodePlan, target: RouteTarget) -> None:
        inputs: list[TensorRef] = []
        for edge in plan.edges:
            produced = self._produced[edge.producer]
            chosen = tensors.renamed(produced.tensors, edge.names)
            if produced.batched != target.batched:
                chosen = tensors.for_step(chosen, produced.batched, target.generation)
            inputs += chosen
        job = self._step_job(plan, target, inputs)
        self._running[job] = plan, target
        if self._keeps_tensors:
            self._count_sent(job)
        target.submit(job)
        for edge in plan.edges:  # Release the inputs only now that the step has its own holds.
            produced = self._produced[edge.producer]
            produced.readers -= 1
            if not produced.readers:
                self._ledger.release(self._produced.pop(edge.producer).tensors)

    def _respond(self, plan: NodePlan) -> None:
        outputs: list[TensorRef] = []
        parameters: dict[str, Parameter] = {}
        for edge in plan.edges:
            produced = self._produced[edge.producer]
            chosen = tensors.renamed(produced.tensors, edge.names)
            if len(chosen) < len(edge.names):
                raise missing_output(chosen, edge.names)
            outputs += tensors.for_response(chosen, produced.batched, self._context.spec)
            parameters |= produced.parameters or {}
        if len(plan.edges) > 1:
            tensors.sort_as_declared(outputs, self._context.spec)
        self._finish(outputs, parameters)

    def _release_all(self) -> None:
        self._unstarted = []
        while self._produced:
            self._ledger.release(self._produced.popitem()[1].tensors)
        for job in list(self._running):
            job.cancel()
