"""Opening a TCP port, for the frontends and for the scheduler's agent check."""

import socket

from shoal.errors import ShoalError


def listen(
    service: str,
    address: str,
    port: int,
    backlog: int,
    reuse_port: bool = False,
    hint: str | None = None,
) -> socket.socket:
    """Return a listening socket.

    An error ends with `hint`, or else names the flags of `service`, such as "http".
    """
    try:
        return socket.create_server(
            (address, port),
            family=socket.AF_INET6 if ":" in address else socket.AF_INET,
            backlog=backlog,
            reuse_port=reuse_port,
            dualstack_ipv6=address == "::" and socket.has_dualstack_ipv6(),
        )
    except (OSError, ValueError, TypeError) as error:  # The last two: a malformed host name.
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        hint = hint or f"see --{service}-address and --{service}-port"
        raise ShoalError(f"cannot listen on {address} port {port}: {cause}; {hint}") from error
