"""Real shared memory, between a writer and a reader, with a thread in the scheduler's place."""

import errno
import fcntl
import mmap
import os
from contextlib import closing, suppress
from pathlib import Path

import pytest

from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.memory_socket import accept_channel, offer_channel
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.arena import Arena, MemoryFullError
from shoal.ipc.shm.segments import SharedMemory
from tests.support.segments import SegmentKeeper, packet_sockets

MIB = 1 << 20


def open_segments():
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            links.append(str(descriptor.readlink()))
    return sorted(link for link in links if link.startswith("/dev/shm/shoal-"))


@pytest.fixture
def keeper():
    keeper = SegmentKeeper()
    yield keeper
    keeper.disconnect()
    for descriptor in keeper.descriptors.values():
        os.close(descriptor)


def test_a_reader_sees_what_was_written_even_after_the_writer_has_gone(keeper):
    writer, reader = keeper.connect(), keeper.connect()
    arena = Arena(writer)
    arena.allocate(100)
    block = arena.allocate(11)
    block.view[:] = b"hello world"
    tensor = TensorRef("x", "UINT8", (5,), block.id, 6, 5)
    writer.close()
    del arena, block
    assert reader.read(tensor) == b"world"


def test_a_segment_has_no_name_and_all_of_its_pages(keeper):
    segment = keeper.connect().create(MIB)
    status = os.fstat(keeper.descriptors[segment.id])
    assert (status.st_nlink, status.st_size, status.st_blocks * 512) == (0, MIB, MIB)
    assert all(link.endswith(" (deleted)") for link in open_segments())


def test_a_reader_can_neither_write_nor_truncate(keeper):
    segment = keeper.connect().create(MIB)
    descriptor = keeper.descriptors[segment.id]
    assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    assert not os.get_inheritable(descriptor)
    with pytest.raises(PermissionError):
        mmap.mmap(descriptor, MIB)
    with pytest.raises(OSError, match="Invalid argument"):
        os.ftruncate(descriptor, 0)
    block = Arena(keeper.connect()).allocate(1)
    assert keeper.connect().read(TensorRef("x", "UINT8", (1,), block.id, 0, 1)).readonly


def test_retiring_returns_the_pages_though_descriptors_are_open(keeper):
    memory = keeper.connect()
    segment = memory.create(MIB)
    memory.retire(segment)
    keeper.disconnect()
    assert (keeper.retired, os.fstat(keeper.descriptors[segment.id]).st_blocks) == ([1], 0)


def test_forgetting_a_segment_closes_the_readers_mapping(keeper):
    block, reader = Arena(keeper.connect()).allocate(1), keeper.connect()
    before = open_segments()
    reader.read(TensorRef("x", "UINT8", (1,), block.id, 0, 1))
    reader.forget(1)
    assert open_segments() == before


def test_a_refusal_gives_the_schedulers_reason_and_leaves_nothing_open(keeper):
    keeper.refusal = "over budget"
    before = open_segments()
    with pytest.raises(MemoryFullError, match="over budget"):
        keeper.connect().create(MIB)
    assert set(open_segments()) <= set(before)


def test_a_full_dev_shm_is_an_error_and_returns_the_grant(keeper, monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", no_space)
    with pytest.raises(MemoryFullError, match=f"no room for {MIB} bytes in /dev/shm"):
        keeper.connect().create(MIB)
    keeper.disconnect()
    assert keeper.retired == [1]


def test_a_lost_scheduler_is_not_mistaken_for_full_memory():
    near, far = packet_sockets()
    far.close()
    with near, pytest.raises(ChannelClosedError):
        SharedMemory(near).create(MIB)


def test_the_greeting_hands_over_a_channel_that_no_child_inherits():
    near, far = packet_sockets()
    with near, far, closing(offer_channel(near)) as ours, closing(accept_channel(far)) as theirs:
        ours.send(Frame([], [1]))
        theirs.send(Frame([], [2]))
        assert (theirs.receive(), ours.receive()) == ([Frame([], [1])], [Frame([], [2])])
        assert not any(map(os.get_inheritable, (theirs.reading, theirs.writing)))


def test_a_scheduler_of_another_release_is_refused():
    near, far = packet_sockets()
    with near, far:
        near.sendall(b"shoal\xff\xff\xff\xff")
        with pytest.raises(ChannelClosedError, match="another release"):
            accept_channel(far)
