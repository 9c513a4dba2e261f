"""Makes an engine that can only be given a TCP port listen on a private Unix socket instead.

Any local user can connect to a loopback port, and would so bypass the server's access check. The
variable SHOAL_PRIVATE_PORT is `PORT:PATH`. A socket that is bound to that port becomes a Unix
socket at that path, with the same descriptor. The worker keeps the port bound itself. So if this
module did not run in an engine, the engine fails to bind, and is never left exposed.
"""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import Any

VARIABLE = "SHOAL_PRIVATE_PORT"


def install() -> None:
    port, _, path = os.environ[VARIABLE].partition(":")
    real_bind = socket.socket.bind

    def bind(self: socket.socket, address: Any) -> None:
        is_tcp = self.family == socket.AF_INET and self.type == socket.SOCK_STREAM
        if is_tcp and address[1] == int(port):
            _make_unix(self)
            with suppress(FileNotFoundError):  # A program may bind once just to test the port.
                os.unlink(path)  # noqa: PTH108
            address = path
        real_bind(self, address)

    socket.socket.bind = bind  # type: ignore[method-assign, assignment]
    with suppress(ImportError):
        _bind_for_uvloop(int(port))


def _bind_for_uvloop(private_port: int) -> None:
    """Bind on uvloop's behalf. It assumes that its own sockets are TCP, but checks a given one."""
    import uvloop

    real_create = uvloop.Loop.create_server

    def create_server(
        self: Any, protocol_factory: Any, host: Any = None, port: Any = None, **options: Any
    ) -> Any:
        if port != private_port:
            return real_create(self, protocol_factory, host, port, **options)
        listener = socket.socket(socket.AF_INET)
        listener.bind((host, port))
        return real_create(self, protocol_factory, sock=listener, **options)

    uvloop.Loop.create_server = create_server  # type: ignore[method-assign]


def _make_unix(listener: socket.socket) -> None:
    timeout_s, is_inheritable = listener.gettimeout(), listener.get_inheritable()
    with socket.socket(socket.AF_UNIX) as unix:
        os.dup2(unix.fileno(), listener.fileno(), is_inheritable)
    # The object remembers its family, by which asyncio decides whether to set TCP's options.
    socket.socket.__init__(listener, socket.AF_UNIX, socket.SOCK_STREAM, 0, listener.detach())
    listener.settimeout(timeout_s)
