"""Reads from an ONNX file what ONNX Runtime does not report about a model's inputs and outputs.

ONNX Runtime shows an unknown rank as a scalar, gives no shape for a sequence's tensors, and forgets
the order of a ZipMap's labels. The `onnx` package is not a dependency, and would load all the
weights. So this module walks protobuf's wire format, and steps over the weights. The constants are
field numbers from onnx.proto.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from msgspec import Struct

from shoal.config.model import ANY_SIZE, Shape

Label = int | str

_MODEL_GRAPH: Final = 7
_GRAPH_NODE, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 11, 12
_NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE = 2, 4, 5
_ATTRIBUTE_INTEGERS, _ATTRIBUTE_STRINGS = 8, 9
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TYPE_SEQUENCE, _TYPE_OPTIONAL = 1, 4, 9
_ELEMENT_TYPE, _TENSOR_SHAPE, _SHAPE_DIMENSION, _DIMENSION_SIZE = 1, 2, 1, 1
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES: Final = {1: 8, 5: 4}  # By wire type.


class GraphFile(Struct, frozen=True):
    """What was read from the file, by the name of each input or output."""

    # The shape of each tensor, or of a sequence's elements. A name is missing if its rank is
    # unknown.
    shapes: dict[str, Shape] = {}
    labels: dict[str, list[Label]] = {}  # The labels of each output of a ZipMap, in order.


def read_graph_file(path: Path, with_labels: bool) -> GraphFile | None:
    """Return None for a file in another format, such as ONNX Runtime's own."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        try:
            graph = _ProtoMessage(data, 0, len(data)).child(_MODEL_GRAPH)
            if graph is None:
                return None
            values = [*graph.children(_GRAPH_INPUT), *graph.children(_GRAPH_OUTPUT)]
            shapes = {one.text(_VALUE_NAME): _shape(one.child(_VALUE_TYPE)) for one in values}
            known = {name: shape for name, shape in shapes.items() if shape is not None}
            return GraphFile(known, _labels(graph) if with_labels else {})
        except (IndexError, KeyError, ValueError):
            return None


class _ProtoMessage:
    """A protobuf message within a mapped file.

    Fields are found by number, and decoded on demand.
    """

    def __init__(self, data: mmap.mmap, start: int, end: int) -> None:
        self._data, self._start, self._end = data, start, end

    def children(self, number: int) -> Iterator["_ProtoMessage"]:
        return (value for value in self._values(number) if isinstance(value, _ProtoMessage))

    def child(self, number: int) -> "_ProtoMessage | None":
        return next(self.children(number), None)

    def texts(self, number: int) -> list[str]:
        return [self._data[one._start : one._end].decode() for one in self.children(number)]

    def text(self, number: int) -> str:
        return next(iter(self.texts(number)), "")

    def integers(self, number: int) -> list[int]:
        """Return a repeated field of signed integers, whether or not it is packed."""
        found = []
        for value in self._values(number):
            if isinstance(value, int):
                found.append(value)
                continue
            position = value._start
            while position < value._end:
                integer, position = self._varint(position)
                found.append(integer)
        return [one - 2**64 if one >= 2**63 else one for one in found]

    def _values(self, number: int) -> Iterator["int | _ProtoMessage"]:
        position = self._start
        while position < self._end:
            key, position = self._varint(position)
            field, wire_type = divmod(key, 8)
            if wire_type not in (_VARINT, _DELIMITED):
                position += _FIXED_BYTES[wire_type]
                continue
            value, start = self._varint(position)
            position = start if wire_type == _VARINT else start + value
            if field == number:
                yield value if wire_type == _VARINT else _ProtoMessage(self._data, start, position)

    def _varint(self, position: int) -> tuple[int, int]:
        """Return the varint at `position`, and the position after it."""
        value = 0
        for index in range(10):
            byte = self._data[position + index]
            value |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                return value, position + index + 1
        raise ValueError("a varint has at most 10 bytes")


def _shape(kind: _ProtoMessage | None) -> Shape | None:
    if kind is None:
        return None
    if container := kind.child(_TYPE_SEQUENCE) or kind.child(_TYPE_OPTIONAL):
        return _shape(container.child(_ELEMENT_TYPE))
    tensor = kind.child(_TYPE_TENSOR)
    if tensor is None or (shape := tensor.child(_TENSOR_SHAPE)) is None:
        return None
    sizes = (sum(axis.integers(_DIMENSION_SIZE)) for axis in shape.children(_SHAPE_DIMENSION))
    return tuple(size if size > 0 else ANY_SIZE for size in sizes)


def _labels(graph: _ProtoMessage) -> dict[str, list[Label]]:
    labels: dict[str, list[Label]] = {}
    for node in graph.children(_GRAPH_NODE):
        if node.text(_NODE_OPERATOR) == "ZipMap":
            found = labels.setdefault(node.text(_NODE_OUTPUT), [])
            for attribute in node.children(_NODE_ATTRIBUTE):
                found += attribute.integers(_ATTRIBUTE_INTEGERS)
                found += attribute.texts(_ATTRIBUTE_STRINGS)
    return labels
