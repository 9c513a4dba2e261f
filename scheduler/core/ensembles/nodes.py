"""The graph of one request in a `GraphFlow`, and the tensors that wait on its edges.

Each edge has a queue of `EdgeTensors`, one for each response of its producer. A node can run when
every one of its edges has an entry. Below a decoupled step there may be many entries, which pair up
in order. An entry from outside the stream is reused for every run.

An entry holds its tensors until it is consumed. Only then does its producer get *credit*, which
lets a stream send more (`ipc/credit.py`). So a slow reader at the end slows every step before it.
"""

from collections import deque
from typing import Final

from msgspec import Struct

from shoal.ipc.credit import cost_bytes
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.inference import Parameter, Reply, TensorRef
from shoal.scheduler.core.ensembles import tensors
from shoal.scheduler.core.ensembles.binding import StepBinding
from shoal.scheduler.core.ensembles.plan import REQUEST, RESPONSE, Names, NodePlan
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.routing.generation import RouteTarget

# How many runs of one step a request may have whose outputs have not been consumed.
MAX_STEP_RUNS: Final = 32

_REQUEST_PLAN: Final = NodePlan(REQUEST, (), [], False)


class StepRun(Struct, eq=False):
    """One job that a node has sent to its step's model. This is a plain record."""

    node: "Node"
    job: Job
    replies: deque[Reply]  # The replies that the node has yet to pass on. Their outputs are held.
    unread_bytes: int = 0  # How much the model has streamed without getting credit for it.
    wanted: bool = True  # False once the node has stopped. Later replies are then discarded.


class _StreamReceipt(Struct):
    """Gives credit for one response in a stream, once all edges have consumed their part of it."""

    run: StepRun
    # The credit to give. It is 0 for a last response, which makes room for another run instead.
    cost_bytes: int
    unsettled: int  # How many calls of `settle` are still to come.

    def settle(self) -> None:
        self.unsettled -= 1
        if self.unsettled:
            return
        if self.cost_bytes:
            self.run.unread_bytes -= self.cost_bytes
            self.run.job.credit(self.cost_bytes)
        else:
            self.run.node.run_consumed()


class EdgeTensors(Struct):
    """The tensors of one response that one consumer reads."""

    tensors: list[TensorRef]  # Under the consumer's names.
    batched: bool  # Whether the shapes have a batch axis.
    parameters: dict[str, Parameter] | None = None  # The parameters of the response.
    receipt: _StreamReceipt | None = None  # Set if the response is part of a stream.


class _Edge(Struct):
    """The way from one producer to one consumer."""

    names: Names
    stream: "Node | None"  # The producer, if it may send more than one response.
    queue: deque[EdgeTensors]

    @property
    def exhausted(self) -> bool:
        """Whether the edge carries a stream that has ended and has been consumed."""
        stream = self.stream
        return stream is not None and stream.closed and not (stream.running or self.queue)


class Node(Struct, eq=False):
    """One step of one request, or one of the graph's two ends: the request and the response."""

    plan: NodePlan
    target: RouteTarget | None  # None for the two ends of the graph.
    ledger: Ledger
    edges: list[_Edge]  # The edges that bring its inputs.
    consumers: list[_Edge]  # The edges that take its outputs.
    running: deque[StepRun]  # Its runs in order, each until its last reply has been passed on.
    unconsumed_runs: int = 0  # The count that `MAX_STEP_RUNS` limits.
    closed: bool = False  # Whether it will start no more runs.

    @property
    def input_has_ended(self) -> bool:
        """Whether a stream that feeds it has ended."""
        return any(edge.exhausted for edge in self.edges)

    def next_inputs(self) -> list[EdgeTensors] | None:
        """Return the first entry of each edge, or None if the node cannot run now."""
        if self.closed or self.unconsumed_runs >= MAX_STEP_RUNS:
            return None
        # A decoupled step has one run at a time. A second stream could fill its window while it
        # waits behind the first, and so block a model that sends both.
        if self.running and self.target is not None and self.target.decoupled:
            return None
        inputs = []
        for edge in self.edges:
            if not edge.queue:
                return None
            inputs.append(edge.queue[0])
        return inputs

    def start(self, job: Job) -> StepRun:
        self.unconsumed_runs += 1
        self.running.append(StepRun(self, job, deque()))
        return self.running[-1]

    def consume_inputs(self) -> None:
        """The node has used `next_inputs`. Drop the entries that came from streams.

        A node that no stream feeds runs only once, so it closes.
        """
        streams = [edge for edge in self.edges if edge.stream is not None]
        for edge in streams:
            self._consume(edge)
        if not streams:
            self.close()

    def run_consumed(self) -> None:
        """All outputs of one of its runs have been consumed."""
        self.unconsumed_runs -= 1

    def collect(self) -> Failure | None:
        """Pass on the replies of its runs in order. Stop at a failure, and return that."""
        assert self.target is not None
        while self.running and (run := self.running[0]).replies:
            if (failure := run.replies[0].failure) is not None:
                return failure
            reply = run.replies.popleft()
            if reply.final:
                self.running.popleft()
            receipt = None
            if self.plan.streamed:
                receipt = _StreamReceipt(run, 0 if reply.final else cost_bytes(reply), 1)
            if reply.outputs or not self.target.decoupled:
                self.pass_on(
                    EdgeTensors(reply.outputs, self.target.batched, reply.parameters, receipt)
                )
            self.ledger.release(reply.outputs)
            if receipt is not None:
                receipt.settle()
        return None

    def pass_on(self, whole: EdgeTensors) -> None:
        """Queue a response on each outgoing edge, with the tensors that its consumer reads."""
        for edge in self.consumers:
            chosen = tensors.renamed(whole.tensors, edge.names)
            self.ledger.hold(chosen)
            edge.queue.append(EdgeTensors(chosen, whole.batched, whole.parameters, whole.receipt))
        if whole.receipt is not None:
            whole.receipt.unsettled += len(self.consumers)

    def close(self) -> bool:
        """Start no more runs, and drop the queued inputs. Return whether that changed anything."""
        changed, self.closed = not self.closed, True
        for edge in self.edges:
            while edge.queue:
                self._consume(edge)
                changed = True
        return changed

    def stop(self) -> None:
        """Close, and cancel its runs."""
        self.close()
        while self.running:
            run = self.running.popleft()
            run.wanted = False
            while run.replies:
                self.ledger.release(run.replies.pop().outputs)
            run.job.cancel()

    def _consume(self, edge: _Edge) -> None:
        entry = edge.queue.popleft()
        self.ledger.release(entry.tensors)
        if entry.receipt is not None:
            entry.receipt.settle()


def build(binding: StepBinding, job: Job, ledger: Ledger) -> list[Node]:
    """Return a request's nodes, producers first. The request is first, and the response last."""
    nodes = {REQUEST: Node(_REQUEST_PLAN, None, ledger, [], [], deque())}
    for plan in binding.plan(job.infer.outputs):
        target = None if plan.step == RESPONSE else binding.choose(plan.step, job.traffic_number)
        node = nodes[plan.step] = Node(plan, target, ledger, [], [], deque())
        for edge_plan in plan.edges:
            producer = nodes[edge_plan.producer]
            edge = _Edge(edge_plan.names, producer if producer.plan.streamed else None, deque())
            node.edges.append(edge)
            producer.consumers.append(edge)
    return list(nodes.values())
