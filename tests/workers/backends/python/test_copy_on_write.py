"""A Python model's large inputs are its own, though they are rarely copied."""

import os
import re
import resource
import socket
import threading

import numpy as np
import pytest

from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.arena import Arena
from shoal.ipc.shm.tensors import read_array
from shoal.workers.backends.python.pb_utils import copy_on_write
from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES
from shoal.workers.backends.python.pb_utils.lending import TensorLender
from tests.support.segments import SegmentKeeper

SIZE = MIN_BYTES + 64  # Neighbours share a page.
OLD_KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14)


class Rig:
    """One block, which its writer fills again and again, and a worker's view of it."""

    def __init__(self, keeper):
        self.arena, self.reader = Arena(keeper.connect()), keeper.connect()
        self.block = self.arena.allocate(3 * SIZE)
        self.lender = TensorLender()
        self.fill(1)

    def fill(self, value):
        np.asarray(self.block.view)[:] = value

    def lend(self, offset=0, size_bytes=SIZE):
        data = self.reader.read(TensorRef("x", "UINT8", (), self.block.id, offset, size_bytes))
        return self.lender.lend("x", read_array(data, "UINT8", (len(data),)))

    def read(self, offset=0, size_bytes=SIZE):
        return self.lend(offset, size_bytes).as_numpy()

    def next_batch(self, value):
        self.lender.end_loans()
        self.fill(value)


@pytest.fixture
def rig():
    keeper = SegmentKeeper()
    yield Rig(keeper)
    keeper.disconnect()
    for descriptor in keeper.descriptors.values():
        os.close(descriptor)


def values(array):
    return set(np.unique(array).tolist())


def is_copy(array):
    return array.flags.owndata


def owner_of(array):
    return array if array.base is None else array.base


def test_a_model_that_only_reads_causes_no_copy(rig):
    for value in range(2, 6):
        rig.next_batch(value)
        np.ones(40 << 20, np.uint8)[::4096].sum()  # Faults that are not on the input.
        for offset in (SIZE, 0):
            array = rig.read(offset)
            assert (values(array), is_copy(array)) == ({value}, OLD_KERNEL)
            assert array.flags.writeable
            del array


def test_a_small_or_unaligned_input_is_copied(rig):
    assert is_copy(rig.read(0, MIN_BYTES - 1))
    assert is_copy(rig.read(1))


def on_a_thread(array, index):
    thread = threading.Thread(target=array.__setitem__, args=(index, 9))
    thread.start()
    thread.join()


def by_the_kernel(array, index):
    reading, writing = os.pipe()
    os.write(writing, b"\x09")
    os.readv(reading, [array[index : index + 1]])
    os.close(reading), os.close(writing)


@pytest.mark.parametrize("index", [0, SIZE // 2, SIZE - 1])
@pytest.mark.parametrize("write", [lambda x, index: x.put(index, 9), on_a_thread, by_the_kernel])
def test_a_write_shows_to_neither_the_writer_of_the_block_nor_a_later_batch(rig, write, index):
    assert values(rig.read(SIZE)) == {1}
    rig.next_batch(2)
    array = rig.read(SIZE)
    write(array, index)
    assert (values(array), is_copy(array), values(rig.block.view)) == ({2, 9}, OLD_KERNEL, {2})
    del array
    rig.next_batch(3)
    later = [rig.read(offset) for offset in (0, SIZE, 2 * SIZE)]
    assert [(values(array), is_copy(array)) for array in later] == [({3}, True)] * 3


@pytest.mark.parametrize("offset", [SIZE, 64, SIZE + 64, 2 * SIZE - 64])
def test_two_inputs_in_the_same_bytes_do_not_see_each_others_writes(rig, offset):
    first, second = rig.read(SIZE), rig.read(offset)
    first[:] = 9
    assert values(second) == {1}
    second[:] = 8
    assert values(first) == {9}


@pytest.mark.parametrize(
    "keep",
    [
        lambda tensor: tensor.as_numpy,
        lambda tensor: tensor.as_numpy().view,
        lambda tensor: tensor.as_numpy()[::-1].reshape(2, -1).T.view,
        lambda tensor: tensor.as_numpy().data.tolist,
        lambda tensor: tensor.as_numpy().view(np.recarray).tolist,
        lambda tensor: np.from_dlpack(tensor).view,
        lambda tensor: np.frombuffer(owner_of(tensor.as_numpy()), np.uint8).view,
    ],
)
def test_what_the_model_keeps_outlives_the_block_and_its_segment(rig, keep):
    kept = keep(rig.lend(SIZE))
    rig.next_batch(2)
    assert values(kept()) == {1}
    assert values(rig.read(SIZE)) == {2}
    rig.lender.end_loans()
    rig.arena.free(rig.block.id)
    rig.arena.trim(urgent=True)
    assert values(rig.block.view) == {0}, "the segment's pages have been returned"
    assert values(kept()) == {1}


def test_the_mapping_behind_a_kept_input_shows_no_other_block(rig):
    kept = rig.read(SIZE)
    rig.next_batch(2)
    mapping = kept.base if OLD_KERNEL else kept.base.base
    assert values(kept) == {1}
    assert OLD_KERNEL or np.count_nonzero(np.frombuffer(mapping, np.uint8)) == SIZE


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_keeps_the_values_that_it_was_given(rig):
    array = rig.read()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(int(array.max()))
    del array
    rig.next_batch(2)
    os.write(writing, b".")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    os.close(reading), os.close(writing)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_that_is_the_first_to_read_an_input_keeps_its_values(rig):
    tensor = rig.lend()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if not (child := os.fork()):
            rig.reader.close()  # As a worker's fork does.
            array = tensor.as_numpy()
            theirs.send(b".")
            theirs.recv(1)
            os._exit(int(array.max()))
        del tensor
        ours.recv(1)
        rig.next_batch(2)
        ours.send(b".")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("_PAGEMAP", "/missing"), ("_PAGEMAP", "/dev/zero"), ("_MADV_POPULATE_WRITE", 9999)],
)
def test_a_kernel_that_lacks_what_it_takes_gets_plain_copies(rig, monkeypatch, name, value):
    monkeypatch.setattr(copy_on_write, name, value)
    array = rig.read()
    assert (values(array), is_copy(array)) == ({1}, True)


def test_an_input_whose_segment_cannot_be_mapped_again_is_copied(rig):
    tensor = rig.lend()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (free + 1, hard))  # Room for the pagemap alone.
    try:
        array = tensor.as_numpy()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert (values(array), is_copy(array)) == ({1}, True)
