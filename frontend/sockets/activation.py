"""Decides which of the sockets that systemd passed serves HTTP, which gRPC, and which metrics.

One socket unit gives all its sockets the same name, so names alone cannot tell them apart.
"""

import logging
import socket
from collections.abc import Mapping, Sequence
from typing import Final

from shoal.errors import ShoalError
from shoal.frontend.sockets.handover import IDLE
from shoal.frontend.sockets.services import ServicePort
from shoal.linux.systemd import PassedSocket

logger = logging.getLogger(__name__)

_WILDCARDS: Final = ("0.0.0.0", "::")
# The services that take a socket by its position. gRPC never does, since a unit may have no socket
# for it.
_POSITIONAL: Final = ("http", "metrics")


def sort_sockets(
    passed: Sequence[PassedSocket], services: Mapping[str, ServicePort]
) -> dict[str, list[socket.socket]]:
    """Return the listening sockets by service, and close those of services that are off.

    They are matched by name, or else by the ports in the settings, or else in the order passed.
    """
    by_port: dict[int, list[PassedSocket]] = {}
    for one in passed:
        if one.name != IDLE:
            by_port.setdefault(_port(one.sock), []).append(one)
    named = {one.name: port for port in by_port for one in by_port[port] if one.name in services}
    sockets = {}
    for name, port in _assign_ports(list(by_port), named, services).items():
        group = [one.sock for one in by_port[port]]
        if services[name].served:
            _check_against_settings(name, group, services[name])
            sockets[name] = group
            continue
        logger.warning(
            "--allow-%s is off, so nothing answers on port %d; take it out of shoal.socket",
            *(name, port),
        )
        for sock in group:
            sock.close()
    return sockets


def _assign_ports(
    passed: list[int], named: dict[str, int], services: Mapping[str, ServicePort]
) -> dict[str, int]:
    """Give each passed port to a service. `named` has the ports whose sockets name theirs."""
    for port in passed:
        if len(names := [name for name in named if named[name] == port]) > 1:
            raise ShoalError(
                f"the sockets named {' and '.join(names)} have one port; give each its own"
            )
    ports = dict(named)
    grpc = services["grpc"]
    matched = (*_POSITIONAL, "grpc") if grpc.served else _POSITIONAL
    for name in sorted(matched, key=lambda name: not services[name].served):
        if services[name].port in passed and services[name].port not in ports.values():
            ports.setdefault(name, services[name].port)
    spare = [port for port in passed if port not in ports.values()]
    waiting = [name for name in _POSITIONAL if name not in ports]
    # While gRPC is off, its port is set aside only if the services that are on can do without it.
    needed = sum(services[name].served for name in waiting)
    if "grpc" not in ports and grpc.port in spare and len(spare) > needed:
        ports["grpc"] = grpc.port
        spare.remove(grpc.port)
    if len(spare) > len(waiting):
        raise ShoalError(
            f"systemd passed sockets for the ports {', '.join(map(str, passed))}, but there is one "
            f"port for HTTP, one for metrics, and port {ports.get('grpc', grpc.port)} for gRPC; "
            "run `shoal systemd install` again or, in a drop-in for shoal.socket, begin with an "
            "empty ListenStream= to clear the earlier ones"
        )
    # There are too few sockets, so the services that are turned on get them first.
    if len(spare) < len(waiting):
        waiting.sort(key=lambda name: not services[name].served)
    return ports | dict(zip(waiting, spare, strict=False))


def _port(sock: socket.socket) -> int:
    tcp = sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM
    if not tcp or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        raise ShoalError(
            f"systemd passed a socket that does not listen for TCP ({sock.getsockname()!r}); "
            "shoal.socket needs ListenStream=ADDRESS:PORT and Accept=no"
        )
    port: int = sock.getsockname()[1]
    return port


def _check_against_settings(service: str, group: list[socket.socket], wanted: ServicePort) -> None:
    """Refuse a socket that is more exposed than the settings allow. Warn of other differences."""
    address, port = wanted.address, wanted.port
    for sock in group:
        real_address, real_port = sock.getsockname()[:2]
        if real_address in _WILDCARDS and address not in _WILDCARDS:
            raise ShoalError(
                f"the settings keep {service} to {address}, but systemd's socket is open on every "
                "address; `shoal systemd install` writes a shoal.socket that agrees with them"
            )
        if port not in (0, real_port) or address not in (*_WILDCARDS, real_address):
            logger.warning(
                "%s is served on %s port %d, from systemd, and not on %s port %d as the settings "
                "say; `shoal systemd install` writes a shoal.socket that agrees with them",
                *(service, real_address, real_port, address, port),
            )
