"""Operations on a connection's socket that asyncio's transport does not offer."""

import asyncio
import math
import socket
import struct
from contextlib import suppress
from typing import Final

from shoal.frontend.buffers import BufferBudget, ReplyAccount
from shoal.frontend.sockets.tcp import activity_of

_NO_LINGER: Final = struct.pack("ii", 1, 0)


class ConnectionReplyAccount(ReplyAccount):
    """Accounts for a connection's write buffer, and for responses that wait to be streamed."""

    def __init__(self, budget: BufferBudget, transport: asyncio.Transport) -> None:
        super().__init__(budget)
        self._transport = transport

    def waited_s(self) -> float:
        if not self._transport.get_write_buffer_size():
            return 0
        try:
            activity = activity_of(self._transport.get_extra_info("socket"))
        except OSError:
            return math.inf
        # If the kernel has nothing left to send, the delay is this process's and not the client's.
        return activity.since_sent_s if activity.unsent_bytes else 0

    def drop(self) -> None:
        reset(self._transport)


def reset(transport: asyncio.Transport) -> None:
    """End a connection with a TCP reset.

    Unlike a close, this frees the kernel's buffers, and the client cannot mistake it for the end of
    a body.
    """
    if (sock := transport.get_extra_info("socket")) is not None:
        with suppress(OSError):  # The socket is already closed.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    transport.abort()


def was_reset(transport: asyncio.Transport) -> bool:
    """Return whether the client has reset the connection."""
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def has_unsent_bytes(transport: asyncio.Transport) -> bool:
    """Return whether this process or the kernel still has bytes to send on a connection."""
    if transport.is_closing():
        return False
    with suppress(OSError):
        sock = transport.get_extra_info("socket")
        return bool(transport.get_write_buffer_size() or activity_of(sock).unsent_bytes)
    return False
