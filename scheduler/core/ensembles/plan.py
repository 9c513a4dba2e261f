"""The part of an ensemble's graph that one set of outputs needs."""

from collections import Counter
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Final

from msgspec import Struct

from shoal.config.model import ModelSpec

# A node is known by its step's index. These two numbers stand for the ends of the graph.
REQUEST: Final = -1
RESPONSE: Final = -2


Names = tuple[tuple[str, str], ...]  # The producer's name for each tensor, and the consumer's.


class EdgePlan(Struct, frozen=True):
    """The tensors that a node reads from one producer."""

    producer: int  # The index of a step, or `REQUEST`.
    names: Names


class NodePlan(Struct, frozen=True):
    """One step, or the response, and where its inputs come from."""

    step: int  # The index of the step, or `RESPONSE`.
    edges: tuple[EdgePlan, ...]  # One edge for each producer that it reads from.
    outputs: list[str]  # The outputs of the step's model that some node reads.
    streamed: bool  # Whether it may produce any number of responses, and not exactly one.
    readers: int = 0  # How many nodes read its outputs.
    reads_request: bool = False  # Whether it reads one of the ensemble's own inputs.
    joins: bool = False  # Whether it, or a node before it, reads from more than one producer.


def plan_for(spec: ModelSpec, decoupled: Sequence[bool], wanted: Sequence[str]) -> list[NodePlan]:
    """Return the nodes that the `wanted` outputs need, producers first and `RESPONSE` last.

    `decoupled` says for each step whether its model streams.
    """
    producers = {tensor.name: (REQUEST, tensor.name) for tensor in spec.inputs}
    for index, step in enumerate(spec.steps):
        producers |= {tensor: (index, output) for output, tensor in step.outputs.items()}

    edges: dict[int, dict[int, list[tuple[str, str]]]] = {}
    read: dict[int, dict[str, None]] = {}
    needed = [RESPONSE]
    for node in needed:  # Walk back from the response. The loop appends to the list.
        inputs = {name: name for name in wanted} if node == RESPONSE else spec.steps[node].inputs
        edges[node] = {}
        for name, tensor in inputs.items():
            producer, output = producers[tensor]
            edges[node].setdefault(producer, []).append((output, name))
            if producer not in read and producer != REQUEST:
                needed.append(producer)
            read.setdefault(producer, {})[output] = None

    readers = Counter(producer for sources in edges.values() for producer in sources)
    nodes: dict[int, NodePlan] = {}
    for node in TopologicalSorter(edges).static_order():
        if node != REQUEST:
            earlier = [nodes[one] for one in edges[node] if one != REQUEST]
            fed_a_stream = any(one.streamed for one in earlier)
            nodes[node] = NodePlan(
                node,
                tuple(EdgePlan(one, tuple(names)) for one, names in edges[node].items()),
                list(read.get(node, ())),
                fed_a_stream or (node != RESPONSE and decoupled[node]),
                readers[node],
                REQUEST in edges[node],
                len(edges[node]) > 1 or any(one.joins for one in earlier),
            )
    return list(nodes.values())
