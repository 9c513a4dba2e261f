"""Binds the listening sockets. This comes first at start-up, so that a busy port fails at once."""

import socket
from collections.abc import Sequence
from typing import Final

import msgspec

from shoal.config.server.settings import Settings
from shoal.frontend.sockets.activation import sort_sockets
from shoal.frontend.sockets.grpc_port import reserve_grpc_port
from shoal.linux.ports import listen
from shoal.linux.systemd import PassedSocket

BACKLOG: Final = 4096


def bind_listeners(
    settings: Settings, passed: Sequence[PassedSocket] = ()
) -> tuple[dict[str, socket.socket], Settings]:
    """Return the sockets by service, and the settings with their real ports.

    A service is bound here unless systemd has passed sockets for it. If it has several, the further
    ones have names such as "http 2". The sockets for gRPC only reserve its port.
    """
    activated = sort_sockets(passed, settings)
    listeners = {service: group[0] for service, group in activated.items()}
    if settings.allow_http and "http" not in activated:
        address, port = settings.http_address, settings.http_port
        listeners["http"] = listen("http", address, port, BACKLOG, settings.reuse_http_port)
    if settings.allow_metrics and "metrics" not in activated:
        address = settings.metrics_address or settings.http_address
        listeners["metrics"] = listen("metrics", address, settings.metrics_port, BACKLOG)
    ports = {f"{service}_port": sock.getsockname()[1] for service, sock in listeners.items()}
    for service, group in activated.items():
        listeners |= {f"{service} {number}": sock for number, sock in enumerate(group[1:], 2)}
    held, settings = reserve_grpc_port(msgspec.structs.replace(settings, **ports))
    return dict(sorted(listeners.items())) | held, settings


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
