"""Chooses the connections to close when the gRPC port has too many.

Connections with no call go first, then those with only idle streams, and last those that wait for
the model with the longest backlog. Each kind is closed only as far as closing all the earlier kinds
would not be enough. So a busy connection never pays for an unused one that is too new to be closed.
"""

from collections.abc import Collection
from itertools import chain
from operator import attrgetter

from shoal.frontend.grpc.transport.connection import GrpcConnection
from shoal.frontend.sockets.backlog import most_backlogged


def choose_evicted(
    connections: Collection[GrpcConnection], wanted_count: int, silent_since_s: float
) -> tuple[list[GrpcConnection], list[GrpcConnection]]:
    """Return the idle connections to close, and the busy ones, to leave `wanted_count`.

    `connections` is ordered from the oldest. None is chosen that was active after `silent_since_s`.
    """
    unused, streaming = [], []
    busy: dict[GrpcConnection, set[str]] = {}
    for connection in connections:
        calls = connection.session.streams.values()
        if not calls:
            unused.append(connection)
        elif awaited := {name for call in calls for name in call.awaited()}:
            busy[connection] = awaited
        else:
            streaming.append(connection)
    idle = _idlest(unused, len(connections) - wanted_count, silent_since_s)
    idle += _idlest(streaming, len(streaming) + len(busy) - wanted_count, silent_since_s)
    return idle, _backlogged(busy, len(busy) - wanted_count, silent_since_s)


def _idlest(
    connections: list[GrpcConnection], count: int, silent_since_s: float
) -> list[GrpcConnection]:
    silent = [one for one in connections if one.active_s <= silent_since_s]
    return sorted(silent, key=attrgetter("active_s"))[: max(count, 0)]


def _backlogged(
    busy: dict[GrpcConnection, set[str]], count: int, silent_since_s: float
) -> list[GrpcConnection]:
    """Those that wait for no other model go first, and among them the newest."""
    if count <= 0 or (found := most_backlogged(chain.from_iterable(busy.values()))) is None:
        return []
    backlog = [
        one
        for one in reversed(busy)
        if found[0] in busy[one] and one.writer.written_s <= silent_since_s
    ]
    return sorted(backlog, key=lambda one: len(busy[one]))[:count]
