"""Reserves the gRPC port for the frontends, which each listen on it with SO_REUSEPORT.

That option would also let a second server listen there, and silently take half of the clients. Two
things prevent that. The port is first bound without the option, which fails if anything already
listens. And a server that does not share its port claims it, by binding a name made from the
address in the kernel's abstract namespace for Unix sockets. Other servers look for that name.
"""

import errno
import logging
import os
import socket
from contextlib import ExitStack
from typing import Final

import msgspec

from shoal.config.server.grpc import DEFAULT_PORT, grpc_warnings
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError

logger = logging.getLogger(__name__)

# The names of the two reserving sockets among the listeners. Nothing accepts from them.
PORT: Final = "gRPC"
CLAIM: Final = "gRPC claim"


def reserve_grpc_port(settings: Settings) -> tuple[dict[str, socket.socket], Settings]:
    """Return the sockets to keep open, and the settings with the real address and port.

    If gRPC is not served, there are no sockets, and `allow_grpc` is false in the settings.
    """
    held: dict[str, socket.socket] = {}
    address = settings.grpc_address or settings.http_address
    port = DEFAULT_PORT if settings.grpc_port is None else settings.grpc_port
    if settings.serves_grpc():
        try:
            if port and port == settings.agent_port:  # The scheduler binds that port later.
                raise OSError(errno.EADDRINUSE, "it is the --agent-port")
            held = _reserve(address, port, settings.reuse_grpc_port)
        except (OSError, ValueError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ShoalError(
                f"cannot listen on {address} port {port}: {cause}; see --grpc-address, "
                "--grpc-port and --reuse-grpc-port, or set --allow-grpc=false"
            ) from error
    for warning in grpc_warnings(settings):
        logger.warning("%s", warning)
    if not held:
        return {}, msgspec.structs.replace(settings, allow_grpc=False)
    host, port = held[PORT].getsockname()[:2]
    host += "".join(address.partition("%")[1:])  # The interface of a link-local address.
    return held, msgspec.structs.replace(
        settings, allow_grpc=True, grpc_address=host, grpc_port=port
    )


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _reserve(address: str, port: int, shared: bool) -> dict[str, socket.socket]:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with ExitStack() as on_failure:
        holder = on_failure.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        holder.bind(socket.getaddrinfo(address, port, family, socket.SOCK_STREAM)[0][4])
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        host, port = holder.getsockname()[:2]
        held = {PORT: holder}
        if not shared:
            held[CLAIM] = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            held[CLAIM].bind(_claim_name(host, port))
            held[CLAIM].listen(0)
        for other in {"0.0.0.0", "::", host} - (set() if shared else {host}):
            if _is_claimed(other, port):
                raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        on_failure.pop_all()
    return held


def _claim_name(host: str, port: int) -> str:
    return f"\0shoal-grpc-{endpoint(host, port)}"


def _is_claimed(host: str, port: int) -> bool:
    """Return whether a server has claimed this port.

    This connects to the name. Trying to bind it would hold the name for a moment, which another
    server that shares the port could mistake for a claim.
    """
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(_claim_name(host, port)) in (0, errno.EAGAIN)
