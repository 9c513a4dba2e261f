"""Binds the listening sockets. This comes first at start-up, so that a busy port fails at once."""

import logging
import socket
from collections.abc import Sequence
from typing import Final

import msgspec

from shoal.config.server.grpc import grpc_warnings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.sockets.activation import sort_sockets
from shoal.frontend.sockets.services import ServicePort, service_ports
from shoal.linux.ports import listen
from shoal.linux.systemd import PassedSocket

logger = logging.getLogger(__name__)

BACKLOG: Final = 4096

# gRPC is on by default, so whoever finds its port taken may not want it at all.
_GRPC_HINT: Final = (
    "see --grpc-address, --grpc-port and --reuse-grpc-port, or set --allow-grpc=false"
)


def bind_listeners(
    settings: Settings, passed: Sequence[PassedSocket] = ()
) -> tuple[dict[str, socket.socket], Settings]:
    """Return the sockets by service, and the settings with their real ports.

    A service is bound here unless systemd has passed sockets for it. If it has several, the further
    ones have names such as "http 2". In the returned settings, `allow_grpc` says whether gRPC is
    served.
    """
    services = service_ports(settings)
    groups = sort_sockets(passed, services)
    for name in ("http", "metrics", "grpc"):
        if services[name].served and name not in groups:
            groups[name] = [_bind(name, services[name])]
    ports = {name: group[0].getsockname()[1] for name, group in groups.items()}
    if "grpc" in groups:
        _check_grpc_port(groups["grpc"][0], ports | {"agent": settings.agent_port})
    for warning in grpc_warnings(settings):
        logger.warning("%s", warning)
    listeners = {
        name if number == 1 else f"{name} {number}": sock
        for name in services
        for number, sock in enumerate(groups.get(name, ()), 1)
    }
    real_ports = {f"{name}_port": port for name, port in ports.items()}
    return listeners, msgspec.structs.replace(settings, allow_grpc="grpc" in groups, **real_ports)


def endpoint_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind(name: str, service: ServicePort) -> socket.socket:
    hint = _GRPC_HINT if name == "grpc" else None
    return listen(name, service.address, service.port, BACKLOG, service.reuse, hint)


def _check_grpc_port(listener: socket.socket, ports: dict[str, int]) -> None:
    """Refuse a gRPC port that another service has too, even where the kernel would allow it.

    A frontend chooses the protocol by the port's number alone, and the scheduler binds the agent
    port only later.
    """
    host, grpc_port = listener.getsockname()[:2]
    for name, port in ports.items():
        if name != "grpc" and port == grpc_port:
            raise ShoalError(
                f"cannot listen on {host} port {port}: it is the --{name}-port; {_GRPC_HINT}"
            )
