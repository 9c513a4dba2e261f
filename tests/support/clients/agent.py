"""A client for the agent port, which asks as HAProxy's agent check does."""

import socket
from contextlib import ExitStack

from tests.support.server import HOST, LIMIT_S


def free_ports(count):
    """Return loopback ports that were free a moment ago, for flags that cannot take port 0."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in held]


def agent_reply(port, greeting=b""):
    with socket.create_connection((HOST, port), LIMIT_S) as sock, sock.makefile() as reader:
        sock.sendall(greeting)
        return reader.read()
