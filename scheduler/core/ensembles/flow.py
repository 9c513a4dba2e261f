"""One request's way through an ensemble.

Each edge of the graph queues *parcels*: the tensors of one response that its consumer reads. A
node fires when every edge has one. Below a decoupled step there may be many, which pair up in
order, while a parcel from outside the stream serves every firing.

A parcel holds its tensors until it is consumed, and only then does its producer get credit, so a
slow reader at the end slows every step before it.
"""

from collections import deque
from typing import Final

from msgspec import Struct

from shoal.config.errors import Code, ShoalError
from shoal.config.model import ModelSpec
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages import Failure, Infer, Parameter, Reply, Tensor
from shoal.ipc.reports import Cause
from shoal.scheduler.core.answers import CANCELLED, Answers, spent
from shoal.scheduler.core.ensembles import tensors
from shoal.scheduler.core.ensembles.binding import Binding, Target
from shoal.scheduler.core.ensembles.plan import REQUEST, RESPONSE, NodePlan
from shoal.scheduler.core.ensembles.slots import Slots
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services

MAX_FIRINGS: Final = 32  # Of one step for one request, until their outputs have been consumed.


class Shared(Struct):
    """What all of an ensemble's requests have in common."""

    label: str
    spec: ModelSpec
    version: int
    answers: Answers
    slots: list[Slots] | None  # For each step, under `max_inflight_requests`.
    services: Services
    flows: dict["Flow", None]


class _Receipt(Struct):
    """One response, until each of its parcels has been consumed."""

    node: "_Node"
    job: Job
    cost_bytes: int  # 0 for a last response, which frees a firing instead.
    parcels: int


class _Parcel(Struct):
    tensors: list[Tensor]  # Under the consumer's names.
    batched: bool  # Whether the producer batches.
    parameters: dict[str, Parameter] | None = None
    receipt: _Receipt | None = None


class _Edge(Struct):
    names: tuple[tuple[str, str], ...]
    stream: "_Node | None"  # The producer, if it may send more than one parcel.
    parcels: deque[_Parcel]


class _Node(Struct, eq=False):
    plan: NodePlan
    target: Target | None  # None for `RESPONSE`.
    edges: list[_Edge]
    consumers: list[_Edge]
    running: dict[Job, deque[Reply]]  # In order of firing, with what each has yet to pass on.
    firings: int = 0
    closed: bool = False  # Whether it will fire no more.


class Flow:
    """Replies and cancels only wake it: it acts in `advance`, when no caller is half done."""

    def __init__(self, job: Job, binding: Binding, shared: Shared) -> None:
        self._job = job
        self._binding = binding
        self._shared = shared
        self._agenda = shared.services.agenda
        self._ledger = shared.services.ledger
        self._steps: dict[Job, _Node] = {}
        self._failure: Failure | None = None
        self._unread_bytes = 0
        request = _Node(NodePlan(REQUEST, (), [], False), None, [], [], {})
        nodes = {REQUEST: request}
        for plan in binding.plan(job.infer.outputs):
            target = None if plan.step == RESPONSE else binding.choose(plan.step)
            node = nodes[plan.step] = _Node(plan, target, [], [], {})
            for edge_plan in plan.edges:
                producer = nodes[edge_plan.producer]
                edge = _Edge(edge_plan.names, producer if producer.plan.streamed else None, deque())
                node.edges.append(edge)
                producer.consumers.append(edge)
        del nodes[REQUEST]
        self._nodes = list(nodes.values())
        binding.acquire()
        shared.flows[self] = None
        job.runner = self
        self._ledger.hold(job.infer.inputs)
        inputs = tensors.from_request(job.infer.inputs, shared.spec)
        self._pass_on(request, _Parcel(inputs, shared.spec.max_batch_size > 0))
        self._ledger.release(job.infer.inputs)
        self._agenda.wake(self)

    @property
    def steps(self) -> list[Job]:
        """The requests that it is waiting for."""
        return list(self._steps)

    def deliver(self, job: Job, reply: Reply) -> None:
        node = self._steps[job]
        if reply.final:
            del self._steps[job]
            if self._shared.slots:
                self._shared.slots[node.plan.step].give_back()
        if job in node.running:
            self._ledger.hold(reply.outputs)
            node.running[job].append(reply)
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
        if self._job.cancelled and not self._job.answered:
            self.abort(CANCELLED)
        for node in self._nodes:
            if self._job.answered:
                return
            if node.running:
                self._collect(node)
            while not node.closed and self._fire(node):
                pass
            if node.plan.streamed:
                self._follow_streams(node)

    def _collect(self, node: _Node) -> None:
        """Pass on what the node's earliest firings have answered."""
        assert node.target is not None
        batched = node.target.generation.spec.max_batch_size > 0
        while node.running:
            job, replies = next(iter(node.running.items()))
            if not replies:
                return
            if replies[0].failure is not None:
                self._fail(node, replies[0].failure)
                return
            reply = replies.popleft()
            if reply.final:
                del node.running[job]
            receipt = None
            if node.plan.streamed:
                receipt = _Receipt(node, job, 0 if reply.final else cost_bytes(reply), 1)
            if reply.outputs or not node.target.generation.spec.decoupled:
                self._pass_on(node, _Parcel(reply.outputs, batched, reply.parameters, receipt))
            self._ledger.release(reply.outputs)
            if receipt is not None:
                self._settle(receipt)

    def _pass_on(self, node: _Node, whole: _Parcel) -> None:
        for edge in node.consumers:
            chosen = tensors.renamed(whole.tensors, edge.names)
            self._ledger.hold(chosen)
            edge.parcels.append(_Parcel(chosen, whole.batched, whole.parameters, whole.receipt))
        if whole.receipt is not None:
            whole.receipt.parcels += len(node.consumers)

    def _fire(self, node: _Node) -> bool:
        parcels = []
        for edge in node.edges:
            if not edge.parcels:
                return False
            parcels.append(edge.parcels[0])
        try:
            fired = (
                self._respond(node, parcels) if node.target is None else self._run(node, parcels)
            )
        except ShoalError as error:
            self._fail(node, Failure(error.message, error.code))
            return False
        if not fired or self._job.answered:
            return False
        streams = [edge for edge in node.edges if edge.stream is not None]
        for edge in streams:
            self._consume(edge)
        if not streams:
            self._close(node)
        return True

    def _run(self, node: _Node, parcels: list[_Parcel]) -> bool:
        assert node.target is not None
        generation, step, slots = node.target.generation, node.plan.step, self._shared.slots
        spec = generation.spec
        # A second stream from the step could fill its window, and block a model that sends both.
        if node.firings >= MAX_FIRINGS or (spec.decoupled and node.running):
            return False
        inputs = []
        for parcel in parcels:
            inputs += tensors.for_step(parcel.tensors, parcel.batched, generation)
        rows = generation.signature.check_inputs(inputs)
        if slots and not slots[step].take(self):
            return False
        size_bytes = sum([tensor.size_bytes for tensor in inputs])
        details, pinned = self._job.infer.details, self._shared.spec.steps[step].version is not None
        infer = Infer(
            0, generation.id, rows, size_bytes, inputs, node.plan.outputs, details, pinned
        )
        job = Job(infer, self, self._agenda.now_ns)
        self._steps[job] = node
        node.running[job] = deque()
        node.firings += 1
        node.target.submit(job)
        return True

    def _respond(self, node: _Node, parcels: list[_Parcel]) -> bool:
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
            tensors.sort_as_asked(outputs, self._job.infer.outputs, self._shared.spec)
        if node.plan.streamed:
            version = self._shared.version
            reply = Reply(self._job.infer.id, outputs, version, None, parameters or None, False)
            self._unread_bytes += cost_bytes(reply)
            self._job.client.deliver(self._job, reply)
        else:
            self._finish(outputs, parameters or None)
        return True

    def _follow_streams(self, node: _Node) -> None:
        """A node is closed by the end of any stream that feeds it, and then drops the others."""
        for edge in node.edges:
            source = edge.stream
            if source is not None and source.closed and not source.running and not edge.parcels:
                node.closed = True
        if node.closed:
            self._close(node)
            if node.target is None:
                self._finish([], None)

    def _close(self, node: _Node) -> None:
        node.closed = True
        for edge in node.edges:
            while edge.parcels:
                self._consume(edge)
        if self._shared.slots and node.target is not None:
            self._shared.slots[node.plan.step].stop_waiting(self)

    def _consume(self, edge: _Edge) -> None:
        parcel = edge.parcels.popleft()
        self._ledger.release(parcel.tensors)
        if parcel.receipt is not None:
            self._settle(parcel.receipt)

    def _settle(self, receipt: _Receipt) -> None:
        receipt.parcels -= 1
        if receipt.parcels:
            return
        if receipt.cost_bytes:
            receipt.job.credit(receipt.cost_bytes)
        else:
            receipt.node.firings -= 1
            self._agenda.wake(self)

    def _fail(self, node: _Node, failure: Failure) -> None:
        where = self._shared.label
        if node.target is not None:
            where += f", step {node.plan.step + 1} ({node.target.generation.label})"
        self._failure = self._failure or Failure(f"{where}: {failure.message}", failure.code)
        if node.plan.streamed:  # What it passed on before still reaches the client, and then this.
            self._stop(node)
        else:
            self._finish([], None)

    def _stop(self, node: _Node) -> None:
        self._close(node)
        running, node.running = node.running, {}
        for job, replies in running.items():
            for reply in replies:
                self._ledger.release(reply.outputs)
            job.cancel()

    def _finish(self, outputs: list[Tensor], parameters: dict[str, Parameter] | None) -> None:
        job, shared = self._job, self._shared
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
                self._stop(node)
        for node in self._nodes:  # Break the cycles, so that no collection is needed.
            node.consumers.clear()
        job.runner = None
        del shared.flows[self]
        self._binding.release()
