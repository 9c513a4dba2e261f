"""The listening sockets, bound before anything else starts so that a busy port fails at once."""

import socket
from typing import Final

import msgspec

from shoal.config.errors import ShoalError
from shoal.config.settings import Settings

BACKLOG: Final = 4096


def bind_listeners(settings: Settings) -> tuple[dict[str, socket.socket], Settings]:
    """Return the sockets by service, and the settings with any port 0 made real."""
    listeners = {}
    if settings.allow_http:
        address, port = settings.http_address, settings.http_port
        listeners["http"] = _bind("http", address, port, settings.reuse_http_port)
    if settings.allow_metrics:
        address = settings.metrics_address or settings.http_address
        listeners["metrics"] = _bind("metrics", address, settings.metrics_port, False)
    ports = {f"{service}_port": sock.getsockname()[1] for service, sock in listeners.items()}
    return listeners, msgspec.structs.replace(settings, **ports)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind(service: str, address: str, port: int, reuse_port: bool) -> socket.socket:
    try:
        return socket.create_server(
            (address, port),
            family=socket.AF_INET6 if ":" in address else socket.AF_INET,
            backlog=BACKLOG,
            reuse_port=reuse_port,
            dualstack_ipv6=address == "::" and socket.has_dualstack_ipv6(),
        )
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ShoalError(
            f"cannot listen on {address} port {port}: {cause}; "
            f"see --{service}-address and --{service}-port"
        ) from error
