"""The graph of one request to an ensemble, and the tensors that wait on its edges.

Each edge queues *parcels*: the tensors of one response that its consumer reads. A node fires when
every edge has one. Below a decoupled step there may be many, which pair up in order, while a
parcel from outside the stream serves every firing.

A parcel holds its tensors until it is consumed, and only then does its producer get credit, so a
slow reader at the end slows every step before it.
"""

from collections import deque
from typing import Final

from msgspec import Struct

from shoal.ipc.credit import cost_bytes
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import Parameter, Reply, TensorRef
from shoal.scheduler.core.ensembles import tensors
from shoal.scheduler.core.ensembles.binding import StepBinding
from shoal.scheduler.core.ensembles.plan import REQUEST, RESPONSE, NodePlan
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.routing.generation import RouteTarget

MAX_STEP_RUNS: Final = 32  # Of one step for one request, until their outputs have been consumed.

_REQUEST_PLAN: Final = NodePlan(REQUEST, (), [], False)


class StepRun(Struct, eq=False):
    """One request to a step."""

    node: "Node"
    job: Job
    replies: deque[Reply]  # Held, and yet to be passed on.
    unread_bytes: int = 0  # What it has had no credit for.
    wanted: bool = True


class _Receipt(Struct):
    """One response in a stream, until each of its parcels has been consumed."""

    run: StepRun
    cost_bytes: int  # 0 for a last response, which makes room for another firing instead.
    parcels: int

    def settle(self) -> None:
        self.parcels -= 1
        if self.parcels:
            return
        if self.cost_bytes:
            self.run.unread_bytes -= self.cost_bytes
            self.run.job.credit(self.cost_bytes)
        else:
            self.run.node.unconsumed_runs -= 1


class EdgeTensors(Struct):
    tensors: list[TensorRef]  # Under the consumer's names.
    batched: bool  # Whether the producer batches.
    parameters: dict[str, Parameter] | None = None
    receipt: _Receipt | None = None


class _Edge(Struct):
    names: tuple[tuple[str, str], ...]
    stream: "Node | None"  # The producer, if it may send more than one parcel.
    parcels: deque[EdgeTensors]

    @property
    def exhausted(self) -> bool:
        stream = self.stream
        return stream is not None and stream.closed and not (stream.running or self.parcels)


class Node(Struct, eq=False):
    plan: NodePlan
    target: RouteTarget | None  # None for the two ends of the graph.
    ledger: Ledger
    edges: list[_Edge]
    consumers: list[_Edge]
    running: deque[StepRun]  # In order, until each has passed on its last reply.
    unconsumed_runs: int = 0
    closed: bool = False  # Whether it will fire no more.

    @property
    def starved(self) -> bool:
        """Whether a stream that feeds it has ended."""
        return any(edge.exhausted for edge in self.edges)

    def next_inputs(self) -> list[EdgeTensors] | None:
        """What it would fire with, if it can fire."""
        if self.closed or self.unconsumed_runs >= MAX_STEP_RUNS:
            return None
        # A second stream from the step could fill its window, and block a model that sends both.
        if self.running and self.target is not None and self.target.decoupled:
            return None
        parcels = []
        for edge in self.edges:
            if not edge.parcels:
                return None
            parcels.append(edge.parcels[0])
        return parcels

    def start(self, job: Job) -> StepRun:
        self.unconsumed_runs += 1
        self.running.append(StepRun(self, job, deque()))
        return self.running[-1]

    def fired(self) -> None:
        streams = [edge for edge in self.edges if edge.stream is not None]
        for edge in streams:
            self._consume(edge)
        if not streams:
            self.close()

    def collect(self) -> Failure | None:
        """Pass on what its earliest firings have answered, up to any failure."""
        assert self.target is not None
        while self.running and (run := self.running[0]).replies:
            if (failure := run.replies[0].failure) is not None:
                return failure
            reply = run.replies.popleft()
            if reply.final:
                self.running.popleft()
            receipt = None
            if self.plan.streamed:
                receipt = _Receipt(run, 0 if reply.final else cost_bytes(reply), 1)
            if reply.outputs or not self.target.decoupled:
                self.pass_on(
                    EdgeTensors(reply.outputs, self.target.batched, reply.parameters, receipt)
                )
            self.ledger.release(reply.outputs)
            if receipt is not None:
                receipt.settle()
        return None

    def pass_on(self, whole: EdgeTensors) -> None:
        for edge in self.consumers:
            chosen = tensors.renamed(whole.tensors, edge.names)
            self.ledger.hold(chosen)
            edge.parcels.append(EdgeTensors(chosen, whole.batched, whole.parameters, whole.receipt))
        if whole.receipt is not None:
            whole.receipt.parcels += len(self.consumers)

    def close(self) -> bool:
        """Fire no more, and drop what waits. Return whether that changed anything."""
        changed, self.closed = not self.closed, True
        for edge in self.edges:
            while edge.parcels:
                self._consume(edge)
                changed = True
        return changed

    def stop(self) -> None:
        """Close, and cancel its firings."""
        self.close()
        while self.running:
            run = self.running.popleft()
            run.wanted = False
            while run.replies:
                self.ledger.release(run.replies.pop().outputs)
            run.job.cancel()

    def _consume(self, edge: _Edge) -> None:
        parcel = edge.parcels.popleft()
        self.ledger.release(parcel.tensors)
        if parcel.receipt is not None:
            parcel.receipt.settle()


def build(binding: StepBinding, job: Job, ledger: Ledger) -> list[Node]:
    """Producers come before their consumers: first the request, and last the response."""
    nodes = {REQUEST: Node(_REQUEST_PLAN, None, ledger, [], [], deque())}
    for plan in binding.plan(job.infer.outputs):
        target = None if plan.step == RESPONSE else binding.choose(plan.step, job.turn)
        node = nodes[plan.step] = Node(plan, target, ledger, [], [], deque())
        for edge_plan in plan.edges:
            producer = nodes[edge_plan.producer]
            edge = _Edge(edge_plan.names, producer if producer.plan.streamed else None, deque())
            node.edges.append(edge)
            producer.consumers.append(edge)
    return list(nodes.values())
