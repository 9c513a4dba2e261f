"""Decides which of the sockets that systemd passed serves HTTP, and which serves metrics.

One socket unit gives all its sockets the same name, so names alone cannot tell them apart.
"""

import logging
import socket
from collections.abc import Sequence
from typing import Final

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.sockets.handover import IDLE
from shoal.linux.systemd import PassedSocket

logger = logging.getLogger(__name__)

_WILDCARDS: Final = ("0.0.0.0", "::")


def sort_sockets(
    passed: Sequence[PassedSocket], settings: Settings
) -> dict[str, list[socket.socket]]:
    """Return the listening sockets by service.

    They are matched by name, or else by the ports in the settings, or else in the order passed.
    """
    by_port: dict[int, list[PassedSocket]] = {}
    for one in passed:
        if one.name != IDLE:
            by_port.setdefault(_port(one.sock), []).append(one)
    wanted = {"http": settings.http_port, "metrics": settings.metrics_port}
    allowed = {"http": settings.allow_http, "metrics": settings.allow_metrics}
    ports = {one.name: port for port in by_port for one in by_port[port] if one.name in wanted}
    if len(set(ports.values())) < len(ports):
        raise ShoalError("the sockets named http and metrics have one port; give each its own")
    services = sorted(wanted, key=lambda service: not allowed[service])
    for service in services:
        if wanted[service] in by_port and wanted[service] not in ports.values():
            ports.setdefault(service, wanted[service])
    spare = [port for port in by_port if port not in ports.values()]
    open_services = [service for service in wanted if service not in ports]
    if len(spare) > len(open_services):
        raise ShoalError(
            f"systemd passed sockets for the ports {', '.join(map(str, by_port))}, but there is "
            "one port for HTTP and one for metrics; in a drop-in for shoal.socket, begin with an "
            "empty ListenStream= to clear the earlier ones"
        )
    # There are too few sockets, so the services that are turned on get them first.
    if len(spare) < len(open_services):
        open_services.sort(key=services.index)
    ports |= zip(open_services, spare, strict=False)

    sockets = {}
    for service, port in ports.items():
        group = [one.sock for one in by_port[port]]
        if allowed[service]:
            _check_against_settings(service, group, wanted[service], settings)
            sockets[service] = group
            continue
        logger.warning(
            "--allow-%s is off, so nothing answers on port %d; take it out of shoal.socket",
            *(service, port),
        )
        for sock in group:
            sock.close()
    return sockets


def _port(sock: socket.socket) -> int:
    tcp = sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM
    if not tcp or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        raise ShoalError(
            f"systemd passed a socket that does not listen for TCP ({sock.getsockname()!r}); "
            "shoal.socket needs ListenStream=ADDRESS:PORT and Accept=no"
        )
    port: int = sock.getsockname()[1]
    return port


def _check_against_settings(
    service: str, group: list[socket.socket], port: int, settings: Settings
) -> None:
    """Refuse a socket that is more exposed than the settings allow. Warn of other differences."""
    address = (service == "metrics" and settings.metrics_address) or settings.http_address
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
