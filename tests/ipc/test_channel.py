"""Frames over real pipes, however the bytes are cut up."""

import os
import random
import struct

import msgspec
import pytest

from shoal.ipc import channel as channel_module
from shoal.ipc.channel import MAX_FRAME_BYTES, Channel, ChannelClosedError
from shoal.ipc.messages.commands import Ask, LoadModel
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import Cancel
from shoal.ipc.messages.workers import LoadFailed


@pytest.fixture
def ends():
    there, back = os.pipe2(os.O_NONBLOCK), os.pipe2(os.O_NONBLOCK)
    writer, reader = Channel(back[0], there[1]), Channel(there[0], back[1])
    yield writer, reader
    writer.close()
    reader.close()


def random_frame(rng, size_bits):
    upload = LoadModel("m", "", {"file": rng.randbytes(rng.getrandbits(rng.randint(0, size_bits)))})
    messages = [Cancel(rng.getrandbits(60)), Ask(1, upload)]
    return Frame(messages[: rng.randint(0, 2)], [rng.getrandbits(40)] * rng.randint(0, 3))


def framed(body):
    return struct.pack("<I", len(body)) + body


def drain(channel):
    frames = []
    while (more := channel.receive()) is not None:
        frames += more
    return frames


@pytest.mark.parametrize("seed", range(20))
def test_frames_survive_being_split_and_joined_anywhere(ends, seed):
    rng = random.Random(seed)
    frames = [random_frame(rng, 9) for _ in range(30)]
    stream = b"".join(framed(msgspec.msgpack.encode(frame)) for frame in frames)
    writer, reader = ends
    received = []
    while stream:
        cut = rng.choice([1, 2, 3, 5, 40, 700])
        os.write(writer.writing, stream[:cut])
        stream = stream[cut:]
        received += drain(reader)
    assert received == frames


@pytest.mark.parametrize("seed", range(5))
def test_what_a_full_pipe_does_not_take_is_kept_in_order(ends, seed):
    rng = random.Random(seed)
    writer, reader = ends
    frames = [Frame([LoadFailed("x" * 600_000)], [])] + [random_frame(rng, 18) for _ in range(30)]
    assert not writer.send(frames[0])
    received = []
    for frame in frames[1:]:
        writer.send(frame)
        if rng.random() < 0.5:
            received += drain(reader)
    while not writer.flush():
        received += drain(reader)
    assert received + drain(reader) == frames


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xc1",
        msgspec.msgpack.encode({"messages": []}),
        msgspec.msgpack.encode([[["NoSuchMessage"]], []]),
        msgspec.msgpack.encode([[["Cancel", "one"]], []]),
        msgspec.msgpack.encode([[], []]) + b"\0",
        msgspec.msgpack.encode([[["LoadFailed", "é"]], []]).replace(b"\xc3", b"\xff"),
        b"\x93\x90\x90" + b"\x91" * 50_000 + b"\x90",
    ],
    ids=["empty", "not msgpack", "map", "tag", "type", "trailing", "not UTF-8", "too deep"],
)
def test_a_malformed_frame_closes_the_channel(ends, body, in_pieces):
    writer, reader = ends
    data = framed(body)
    if in_pieces:
        os.write(writer.writing, data[:2])
        assert reader.receive() == []
    os.write(writer.writing, data[2:] if in_pieces else data)
    with pytest.raises(ChannelClosedError, match="malformed"):
        drain(reader)


def test_an_oversized_frame_is_refused_from_its_length_alone(ends):
    writer, reader = ends
    os.write(writer.writing, struct.pack("<I", MAX_FRAME_BYTES + 1))
    with pytest.raises(ChannelClosedError, match=f"declares {MAX_FRAME_BYTES + 1} bytes"):
        reader.receive()


def test_only_so_much_waits_for_a_peer_that_does_not_read(ends, monkeypatch):
    monkeypatch.setattr(channel_module, "MAX_FRAME_BYTES", 1 << 20)
    writer, _ = ends
    with pytest.raises(ChannelClosedError, match="unsent"):
        for _ in range(1000):
            writer.send(Frame([LoadFailed("x" * 50_000)], []))


def test_frames_sent_before_a_close_arrive_and_half_a_frame_does_not(ends):
    writer, reader = ends
    assert reader.receive() is None
    writer.send(Frame([Cancel(1)], []))
    os.write(writer.writing, framed(b"\x92\x90\x90")[:-1])
    writer.close()
    assert reader.receive() == [Frame([Cancel(1)], [])]
    with pytest.raises(ChannelClosedError, match="closed"):
        reader.receive()
    with pytest.raises(ChannelClosedError):
        reader.send(Frame([], []))
