"""Memory in which each row says what it is, so that tensors can be split, rejoined and cached."""

from msgspec import Struct

from shoal.ipc.shm.digests import add_digests
from shoal.ipc.shm.pieces import parts_of
from tests.simulator import memory
from tests.simulator.memory import content
from tests.simulator.timeline import require

_CORRUPTION = "a block was reused while readable"


class Stamp(Struct):
    """What a tensor is filled with."""

    text: str
    first_row: int = 0  # The index of its first row among those of the client's request.
    # The fingerprints of all model versions that it was computed by.
    lineage: frozenset[str] = frozenset()


class Value(str):
    """A tensor's text, which the oracle compares, with the rest of its `Stamp` as attributes."""

    __slots__ = ("first_row", "lineage")


class Memory(memory.Memory):
    def add_digests(self, tensors, secret):
        require(secret, "a digest was asked for without a key")
        add_digests(tensors, self.written[tensors[0].block], secret)

    def read(self, tensor):
        data = b"".join(map(self._bytes, parts_of([tensor])))
        rows, length = tensor.shape
        require(len(data) == rows * length, "a tensor's pieces do not make up its shape")
        texts, places, lineages = zip(
            *(_fields(data[at : at + length]) for at in range(0, len(data), length)), strict=True
        )
        value = Value(texts[0])
        value.first_row = first = int(places[0])
        in_order = list(map(int, places)) == list(range(first, first + rows))
        require(in_order and len(set(texts)) == 1, "a tensor has rows that are misplaced")
        value.lineage = frozenset().union(*(self._world.lineages[int(one)] for one in lineages))
        return value

    def _content(self, stamp, tensor):
        lineages = self._world.lineages  # A lineage is too long for a row, so rows have its index.
        if stamp.lineage not in lineages:
            lineages.append(stamp.lineage)
        number = lineages.index(stamp.lineage)
        rows, length = tensor.shape
        return b"".join(
            content(f"{stamp.text} {tensor.name}|{stamp.first_row + row}|{number}", length)
            for row in range(rows)
        )


def _fields(row):
    text = row.partition(b";")[0].decode()
    require(text.count("|") == 2 and row == content(text, len(row)), _CORRUPTION)
    return text.split("|")
