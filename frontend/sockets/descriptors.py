"""Divides a frontend's file descriptors, so that connections can never take them all."""

import resource
from typing import Final

from msgspec import Struct

from shoal.config.server.settings import Settings

_MIN_RESERVE: Final = 128


class ConnectionLimits(Struct, frozen=True):
    http: int  # This includes the connections to the metrics port.
    grpc: int


def connection_limits(settings: Settings, descriptors: int | None = None) -> ConnectionLimits:
    """Return `--http-max-connections` for each protocol, or less if descriptors are too few.

    A quarter of the descriptors is kept for segments of shared memory, clients' regions, listeners
    and the link to the scheduler. HTTP may have two thirds of the rest, or all if gRPC is off.
    """
    descriptors = descriptors or resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    spare = descriptors - max(descriptors // 4, min(_MIN_RESERVE, descriptors * 2 // 3))
    wanted = settings.http_max_connections
    if not settings.allow_grpc:
        return ConnectionLimits(min(wanted, spare), 0)
    http = min(wanted, spare * 2 // 3)
    return ConnectionLimits(http, min(wanted, spare - http))
