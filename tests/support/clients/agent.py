"""The agent check, as HAProxy makes it."""

import socket
from contextlib import ExitStack

from tests.support.server import HOST, LIMIT_S


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in held]


def agent_reply(port, greeting=b""):
    with socket.create_connection((HOST, port), LIMIT_S) as sock, sock.makefile() as reader:
        sock.sendall(greeting)
        return reader.read()
