"""The socket on which a process asks the scheduler for segments, and descriptors travel.

It is separate from the channel so that a call can be answered at once, whatever is waiting there.
That keeps allocating and reading synchronous, and descriptors off the request path.
"""

import array
import socket
import struct
from typing import Final

import msgspec

from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages import PROTOCOL, Grant, MemoryCall

CALL_LIMIT_S: Final = 10.0
_PACKET_BYTES: Final = 1024
_GREETING: Final = struct.pack("<5sI", b"shoal", PROTOCOL)

_decoder: Final = msgspec.msgpack.Decoder(MemoryCall | Grant)


def offer_memory_socket(channel_socket: socket.socket) -> socket.socket:
    """Open a new channel: send the peer its end of a memory socket, and return the other."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        try:
            _send(channel_socket, _GREETING, theirs.fileno())
        except ChannelClosedError:
            ours.close()
            raise
    ours.setblocking(False)
    return ours


def accept_memory_socket(channel_socket: socket.socket) -> socket.socket:
    greeting, descriptor = _receive(channel_socket, len(_GREETING))
    sock = None if descriptor is None else socket.socket(fileno=descriptor)
    if sock is None or greeting != _GREETING:
        raise ChannelClosedError("the scheduler runs another release of Shoal; restart both")
    sock.settimeout(CALL_LIMIT_S)
    return sock


def send_packet(
    sock: socket.socket, message: MemoryCall | Grant, descriptor: int | None = None
) -> None:
    _send(sock, msgspec.msgpack.encode(message), descriptor)


def receive_packet(sock: socket.socket) -> tuple[MemoryCall | Grant, int | None]:
    """Raises `BlockingIOError` if the socket does not block and nothing has arrived."""
    data, descriptor = _receive(sock, _PACKET_BYTES)
    try:
        return _decoder.decode(data), descriptor
    except msgspec.DecodeError as error:
        raise ChannelClosedError(f"a packet is malformed: {error}") from None


def _send(sock: socket.socket, data: bytes, descriptor: int | None) -> None:
    try:
        if descriptor is None:
            sock.send(data)
        else:
            socket.send_fds(sock, [data], [descriptor])
    except OSError as error:
        raise ChannelClosedError(str(error)) from error


def _receive(sock: socket.socket, size_bytes: int) -> tuple[bytes, int | None]:
    # socket.recv_fds ignores its flags, and a model's children must not inherit the descriptor.
    descriptors = array.array("i")
    room = socket.CMSG_LEN(descriptors.itemsize)
    try:
        data, ancillary, _, _ = sock.recvmsg(size_bytes, room, socket.MSG_CMSG_CLOEXEC)
    except BlockingIOError:
        raise
    except OSError as error:
        raise ChannelClosedError(str(error)) from error
    if not data:
        raise ChannelClosedError("the connection was closed")
    for _, _, raw in ancillary:
        descriptors.frombytes(raw)
    return data, descriptors[0] if descriptors else None
