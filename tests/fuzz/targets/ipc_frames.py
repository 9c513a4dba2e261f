"""Frames on real pipes: the same however they are cut, and bad ones only close the channel."""

import os
import struct
from contextlib import closing

import msgspec

from shoal.ipc.channel import MAX_FRAME_BYTES, Channel, ChannelClosedError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, RunBatch
from shoal.ipc.messages.catalog import CatalogUpdate, ModelEntry, VersionEntry
from shoal.ipc.messages.commands import Answer, Ask, EmptyReply, LoadModel
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import (
    Cancel,
    Infer,
    Reply,
    RequestDetails,
    TensorPiece,
    TensorRef,
)
from shoal.ipc.messages.workers import HashSettings
from tests.fuzz.models import BATCHED
from tests.fuzz.mutation import chance_of, pieces_of

CLOSED = "closed"


def framed(payload):
    return struct.pack("<I", len(payload)) + payload


def stream(*frames):
    return b"".join(framed(msgspec.msgpack.encode(Frame(one, [7]))) for one in frames)


_TENSOR = TensorRef("x", "FP32", (1, 2), 1, 0, 8, pieces=[TensorPiece(1, 0, 8, 8, 2)])
_INFER = Infer(1, 2, 1, 8, [_TENSOR], ["y"], RequestDetails("id", {"a": 1.5, "b": True}, "s"))
_ENTRY = ModelEntry((VersionEntry(1, 1, BATCHED.spec),))
SEEDS = [
    stream([_INFER, Cancel(1)], [], [RunBatch([_INFER])]),
    stream([BatchDone([Reply(1, [_TENSOR]), None, Reply(2, [], 1, Failure("no"))])]),
    stream([Ask(1, LoadModel("m", "{}", {"f": b"\0"})), Answer(1, EmptyReply())]),
    stream([HashSettings(b"key", frozenset("a")), CatalogUpdate(1, True, True, {"m": _ENTRY})]),
]
WORDS = [b"\0\0\0\0", b"\xff" * 4, b"\xdd\0\0\1\0", b"\xc0", b"\xc1", b"\x91" * 40, b"\xd6\xff"]
FOUND = []


def check(data):
    check_stream(data)
    check_stream(framed(data[4:]))  # Damage seldom leaves the length right.


def check_stream(data):
    frames = reference(data)
    for pieces in ([data], pieces_of(data, chance_of(data))):
        received = receive(pieces)
        if CLOSED in frames:  # Frames that came in the same read as a bad one are lost with it.
            assert received.pop() is CLOSED
            assert repr(received) == repr(frames[: len(received)])
        else:
            assert repr(received) == repr(frames)
    with closing(looped()) as channel:
        for frame in frames:
            if frame is not CLOSED:
                assert channel.send(frame)
                (again,) = channel.receive()
                assert again == frame or repr(again) == repr(frame)  # It may hold a NaN.


def reference(data):
    frames = []
    while len(data) >= 4:
        size_bytes, data = int.from_bytes(data[:4], "little"), data[4:]
        if size_bytes > len(data):
            return [*frames, CLOSED] if size_bytes > MAX_FRAME_BYTES else frames
        try:
            frames.append(msgspec.msgpack.decode(data[:size_bytes], type=Frame))
        except Exception:
            return [*frames, CLOSED]
        data = data[size_bytes:]
    return frames


def looped():
    return Channel(*os.pipe2(os.O_NONBLOCK))


def receive(pieces):
    frames = []
    with closing(looped()) as channel:
        for piece in pieces:
            os.write(channel.writing, piece)
            try:
                frames += channel.receive() or []
            except ChannelClosedError:
                return [*frames, CLOSED]
    return frames
