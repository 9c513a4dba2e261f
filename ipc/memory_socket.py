"""The Unix socket between the scheduler and a peer, which exists to pass descriptors.

Its first packet is the scheduler's greeting, with the pipes of the peer's channel. All later
packets are about segments of shared memory (`shoal.ipc.messages.memory`). These do not queue behind
the messages on the channel, so they are answered at once, and a peer can block until then.
"""

import array
import os
import socket
import struct
from contextlib import ExitStack
from typing import Final

import msgspec

from shoal.ipc.channel import Channel, ChannelClosedError
from shoal.ipc.messages.memory import MemoryCall, SegmentGrant
from shoal.ipc.messages.version import protocol_version

CALL_LIMIT_S: Final = 10.0
_PACKET_BYTES: Final = 1024

_decoder: Final = msgspec.msgpack.Decoder(MemoryCall | SegmentGrant)


def offer_channel(sock: socket.socket) -> Channel:
    """In the scheduler: send the peer its end of a new channel, and return the scheduler's end."""
    with ExitStack() as ours, ExitStack() as theirs:
        their_reading, writing = os.pipe()
        theirs.callback(os.close, their_reading)
        ours.callback(os.close, writing)
        reading, their_writing = os.pipe()
        theirs.callback(os.close, their_writing)
        ours.callback(os.close, reading)
        sock.setblocking(False)
        _send(sock, _greeting(), [their_reading, their_writing])
        ours.pop_all()
    channel = Channel(reading, writing)
    channel.unblock()
    return channel


def accept_channel(sock: socket.socket) -> Channel:
    """In a peer: receive the channel, and check that the scheduler speaks the same protocol."""
    sock.settimeout(CALL_LIMIT_S)
    greeting, descriptors = _receive(sock)
    if greeting != _greeting() or len(descriptors) != 2:
        for descriptor in descriptors:
            os.close(descriptor)
        raise ChannelClosedError("the scheduler runs another release of Shoal; restart both")
    return Channel(*descriptors)


def _greeting() -> bytes:
    return struct.pack("<5sI", b"shoal", protocol_version())


def send_packet(
    sock: socket.socket, message: MemoryCall | SegmentGrant, descriptor: int | None = None
) -> None:
    _send(sock, msgspec.msgpack.encode(message), [] if descriptor is None else [descriptor])


def receive_packet(sock: socket.socket) -> tuple[MemoryCall | SegmentGrant, int | None]:
    """Return a message and its descriptor, if it has one.

    Raises `BlockingIOError` if the socket is non-blocking and nothing has arrived.
    """
    data, descriptors = _receive(sock)
    try:
        return _decoder.decode(data), descriptors[0] if descriptors else None
    except msgspec.DecodeError as error:
        raise ChannelClosedError(f"a packet is malformed: {error}") from None


def _send(sock: socket.socket, data: bytes, descriptors: list[int]) -> None:
    try:
        socket.send_fds(sock, [data], descriptors)
    except OSError as error:
        raise ChannelClosedError(str(error)) from error


def _receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    # `socket.recv_fds` ignores its flags, and without MSG_CMSG_CLOEXEC the programs that a model
    # starts would inherit the descriptors.
    descriptors = array.array("i")
    room = socket.CMSG_LEN(2 * descriptors.itemsize)
    try:
        data, ancillary, _, _ = sock.recvmsg(_PACKET_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    except BlockingIOError:
        raise
    except OSError as error:
        raise ChannelClosedError(str(error)) from error
    if not data:
        raise ChannelClosedError("the connection was closed")
    for _, _, raw in ancillary:
        descriptors.frombytes(raw)
    return data, descriptors.tolist()
