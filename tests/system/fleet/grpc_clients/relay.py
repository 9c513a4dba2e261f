"""A TCP relay that counts what passes, to show that a client compressed or did not reconnect."""

import socket
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tests.support.server import HOST, in_thread


@dataclass
class Traffic:
    address: str  # Where the client is to connect.
    connections: int = 0
    request_bytes: int = 0
    response_bytes: int = 0


@contextmanager
def counting_relay(port):
    """Forward connections to this port, and yield their `Traffic`."""

    def copy(source, target, counter):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                setattr(traffic, counter, getattr(traffic, counter) + len(data))
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def forward(near):
        with near, socket.create_connection((HOST, port)) as far:
            responses = in_thread(copy, far, near, "response_bytes")
            copy(near, far, "request_bytes")
            responses.result()

    def accept():
        while True:
            near, _ = listener.accept()
            traffic.connections += 1
            in_thread(forward, near)

    with socket.create_server((HOST, 0)) as listener:
        traffic = Traffic(f"{HOST}:{listener.getsockname()[1]}")
        in_thread(accept)
        try:
            yield traffic
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # Unlike closing it, this ends `accept`.
