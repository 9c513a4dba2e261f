"""Cutting and joining by rows, against NumPy."""

from itertools import count

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm import pieces
from shoal.ipc.shm.tensors import join_bytes, read_array

ELEMENTS = {"INT16": st.integers(-999, 999), "BYTES": st.binary(max_size=6)}


class Memory:
    def __init__(self):
        self._blocks = {}
        self._assembler = pieces.Assembler(self._read)

    def write(self, array, datatype):
        data = bytes(join_bytes(array.ravel().tolist())) if datatype == "BYTES" else array.tobytes()
        block = len(self._blocks) + 1
        self._blocks[block] = memoryview(b"other" + data + b"other")
        return TensorRef("x", datatype, array.shape, block, 5, len(data))

    def read(self, tensor):
        data = self._assembler.assemble(tensor.datatype, tensor.pieces)
        return read_array(data, tensor.datatype, tensor.shape).tolist()

    def _read(self, piece):
        return self._blocks[piece.block][piece.offset : piece.offset + piece.size_bytes]


@settings(deadline=None, max_examples=150)
@given(st.data(), st.sampled_from(sorted(ELEMENTS)), st.lists(st.integers(0, 3), max_size=2))
def test_any_cuts_of_any_joins_read_as_the_same_rows_in_any_order(data, datatype, dims):
    memory, cuts, arrays = Memory(), count(1), []
    for rows in data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)):
        array = np.empty((rows, *dims), object if datatype == "BYTES" else np.int16)
        values = st.lists(ELEMENTS[datatype], min_size=array.size, max_size=array.size)
        array.reshape(-1)[:] = data.draw(values)
        arrays.append(array)
    written = [memory.write(array, datatype) for array in arrays]
    tensor, whole = written[0], np.concatenate(arrays)
    if len(written) > 1:
        tensor = pieces.joined(written)
        assert memory.read(tensor) == whole.tolist()
    for _ in range(3):  # A piece may be cut again, by a step of the ensemble that cut it.
        step, split_id = data.draw(st.integers(1, len(whole))), next(cuts)
        parts = {
            start: pieces.rows_of(tensor, start, min(step, len(whole) - start), split_id)
            for start in range(0, len(whole), step)
        }
        for start in data.draw(st.permutations(list(parts))):
            assert memory.read(parts[start]) == whole[start : start + step].tolist()
            assert set(pieces.blocks_of([parts[start]])) <= {one.block for one in written}
        assert memory.read(pieces.joined(list(parts.values()))) == whole.tolist()
        tensor, whole = parts[start], whole[start : start + step]


def test_digests_tell_rows_and_their_order_apart_and_need_every_part():
    one, other = (TensorRef("x", "UINT8", (4, 1), 1, 0, 4, 4, key * 32) for key in (b"a", b"b"))
    made = [pieces.rows_of(t, *span, 1) for t in (one, other) for span in [(0, 1), (0, 2), (2, 2)]]
    made += [pieces.joined([one, other]), pieces.joined([other, one])]
    assert len({tensor.digest for tensor in made}) == len(made)
    assert pieces.rows_of(one, 0, 1, 2).digest == made[0].digest
    other.digest = b""
    assert pieces.joined([one, other]).digest == pieces.rows_of(other, 0, 1, 1).digest == b""
