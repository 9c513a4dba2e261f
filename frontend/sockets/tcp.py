"""What the kernel knows about a TCP connection. It stays right while the event loop is busy."""

import socket
import struct
from typing import Final

from msgspec import Struct

# Of Linux's `struct tcp_info`: last_data_sent and last_data_recv in ms, and notsent_bytes.
_TCP_INFO: Final = struct.Struct("44xI4xI88xI")


class Activity(Struct, frozen=True):
    since_sent_s: float  # A peer that does not read closes its window, and is then sent nothing.
    since_received_s: float
    unsent_bytes: int


def activity_of(sock: socket.socket) -> Activity:
    """Raises `OSError` if the socket is closed, or is not TCP."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    sent_ms, received_ms, unsent_bytes = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    return Activity(sent_ms / 1000, received_ms / 1000, unsent_bytes)
