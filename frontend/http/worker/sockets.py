"""What a connection needs of its socket that asyncio's transport does not offer."""

import asyncio
import math
import socket
import struct
from contextlib import suppress
from typing import Final

from shoal.frontend.buffers import BufferBudget, Holding
from shoal.frontend.sockets.tcp import activity_of

_NO_LINGER: Final = struct.pack("ii", 1, 0)


class UnreadReplies(Holding):
    """Those in a transport's write buffer, and a stream's responses that wait to be written."""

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
        # If the kernel has nothing left to send, it is the client that waits for this process.
        return activity.since_sent_s if activity.unsent_bytes else 0

    def drop(self) -> None:
        reset(self._transport)


def reset(transport: asyncio.Transport) -> None:
    """Unlike a close, this frees the kernel's buffers, and cannot pass for the end of a body."""
    if (sock := transport.get_extra_info("socket")) is not None:
        with suppress(OSError):  # It is closed already.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    transport.abort()


def has_failed(transport: asyncio.Transport) -> bool:
    """Whether the client has reset the connection."""
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
