"""Closes gRPC connections that are using up the connection limit, or the memory for responses.

grpcio lets a server neither list its connections nor close one, and frees a response that it has
been given only when the client takes it or the connection ends. So the sockets are looked up among
this process's descriptors, and shut down. To grpcio, that is a client that has gone.
"""

import asyncio
import errno
import os
import socket
import stat
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import chain, islice
from time import monotonic
from typing import Any, Final
from urllib.parse import unquote

from shoal.frontend.buffers import STALLED_AFTER_S, BufferBudget, ReplyAccount
from shoal.frontend.sockets.backlog import most_backlogged
from shoal.frontend.sockets.tcp import activity_of

IDLE_AFTER_S: Final = 0.5  # A connection is idle after this long without a byte either way.
FLOODED_IDLE_AFTER_S: Final = 0.02  # The same, while connections with no call nearly fill the port.
# A write counts as progressing while its connection is sending. But that traffic may belong to
# other calls, so a write that has taken this long counts as stalled anyway.
MAX_WRITE_S: Final = 10.0

_MIN_SWEEP_S: Final = 0.02
_MAX_SWEEP_S: Final = 0.25
# The fastest that connections may be expected to arrive. A low limit fills sooner at this rate, so
# the connections are then counted more often.
_CONNECTIONS_PER_S: Final = 20_000
_SWEEPING_SHARE: Final = 0.05  # The most of the frontend's time that sweeping may take.
_FREE_DIVISOR: Final = 8  # An eighth of the limit is kept free for new connections.
_DESCRIPTORS: Final = "/proc/self/fd"

ClientAddress = tuple[str, int]
# What each running call is waiting for, by the call's context: the names of models, or else the
# name of its own method. A stream with no request in flight is waiting for nothing.
RunningCalls = dict[Any, Iterable[str]]


def address_of(context: Any) -> ClientAddress:
    """Return the address and port of a call's client, from text like `ipv6:%5B::1%5D:5000`."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    return _plain_address(host.strip("[]")), int(port) if port.isdigit() else 0


class GrpcConnections:
    """Finds the sockets that grpcio has accepted, and closes some when there are too many."""

    def __init__(
        self,
        port: int,
        limit: int,
        http_connections: Callable[[], int],
        on_refusal: Callable[[], None],
    ) -> None:
        self.limit = limit
        self.calls: RunningCalls = {}
        self._port = port
        self._target_count = max(limit - max(limit // _FREE_DIVISOR, 1), 1)
        self._http_connections = http_connections
        self._on_refusal = on_refusal
        # As last seen. grpcio may have closed any since.
        self._descriptors: dict[ClientAddress, int] = {}
        self._searched_s = 0.0

    async def keep_room(self) -> None:
        """Keep the number of connections below the limit, until cancelled.

        At its limit, grpcio would refuse every new connection, even that of a health check.
        """
        period_s = min(max(self.limit / _CONNECTIONS_PER_S, _MIN_SWEEP_S), _MAX_SWEEP_S)
        last_count = 0
        while True:
            started_s = monotonic()
            with suppress(OSError):  # No descriptor is free to look with.
                # An upper bound on the gRPC connections, which is cheaper than a search.
                count = len(os.listdir(_DESCRIPTORS)) - self._http_connections()  # noqa: PTH208
                changed, last_count = count != last_count, count
                due = started_s - self._searched_s >= _MAX_SWEEP_S
                if count > self._target_count and (
                    changed or due or len(self._descriptors) > self._target_count
                ):
                    self._search()
                    self._close_excess()
            await asyncio.sleep(max(period_s, (monotonic() - started_s) / _SWEEPING_SHARE))

    def since_sent_s(self, client: ClientAddress) -> float | None:
        """Return how long ago this client was last sent anything, or None if that is unknown."""
        with suppress(OSError), self._socket_of(client) as sock:
            return activity_of(sock).since_sent_s
        return None

    def close(self, client: ClientAddress) -> None:
        with suppress(OSError), self._socket_of(client) as sock:
            sock.shutdown(socket.SHUT_RDWR)

    def _close_excess(self) -> None:
        """Close connections with no call, then idle streams, then those waiting in a backlog.

        Each kind is closed only as far as closing all the earlier kinds would not be enough. So a
        busy connection never pays for an unused one that is merely too new to be closed yet.
        """
        excess = len(self._descriptors) - self._target_count
        if excess <= 0:
            return
        awaited: dict[ClientAddress, set[str]] = {}  # Ordered by each one's oldest call.
        for context, models in self.calls.items():
            if (client := address_of(context)) in self._descriptors:
                awaited.setdefault(client, set()).update(models)
        unused = self._descriptors.keys() - awaited.keys()
        flooded = 2 * excess > self.limit - self._target_count and len(unused) > 2 * excess
        self._close_idlest(unused, excess, FLOODED_IDLE_AFTER_S if flooded else IDLE_AFTER_S)
        busy = {client: models for client, models in awaited.items() if models}
        self._close_idlest(
            awaited.keys() - busy.keys(), len(awaited) - self._target_count, IDLE_AFTER_S
        )
        self._close_backlogged(busy, len(busy) - self._target_count)

    def _close_idlest(
        self, clients: Iterable[ClientAddress], count: int, idle_after_s: float
    ) -> None:
        if count <= 0:
            return
        idle = []
        for client in clients:
            with suppress(OSError), self._socket_of(client) as sock:
                activity = activity_of(sock)
                idle.append((min(activity.since_sent_s, activity.since_received_s), client))
        for idle_s, client in sorted(idle, reverse=True)[:count]:
            if idle_s >= idle_after_s:
                self.close(client)

    def _close_backlogged(self, busy: dict[ClientAddress, set[str]], count: int) -> None:
        """Close connections that wait for the most backlogged model, which cancels their calls.

        Those that wait for no other model go first, and among them the newest.
        """
        if count <= 0 or (found := most_backlogged(chain.from_iterable(busy.values()))) is None:
            return
        backlog = [client for client in reversed(busy) if found[0] in busy[client]]
        backlog.sort(key=lambda client: len(busy[client]))
        unanswered = (
            client for client in backlog if (self.since_sent_s(client) or 0) >= IDLE_AFTER_S
        )
        for client in islice(unanswered, count):
            self._on_refusal()
            self.close(client)

    def _search(self) -> None:
        """Look through all of this process's descriptors for connections to the gRPC port."""
        found = {}
        for descriptor in map(int, os.listdir(_DESCRIPTORS)):  # noqa: PTH208
            with suppress(OSError), _duplicate_socket(descriptor) as sock:
                if (client := self._client_of(sock)) is not None:
                    found[client] = descriptor
        self._descriptors, self._searched_s = found, monotonic()

    def _socket_of(self, client: ClientAddress) -> socket.socket:
        """Return a duplicate of a client's socket, for the caller to close, or raise `OSError`."""
        with suppress(OSError):
            return self._known_socket_of(client)
        if monotonic() - self._searched_s > STALLED_AFTER_S:  # Newer ones cannot have stalled.
            self._search()
        return self._known_socket_of(client)

    def _known_socket_of(self, client: ClientAddress) -> socket.socket:
        """Check the duplicate's address, since gRPC's threads may have reused the descriptor."""
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(_duplicate_socket(self._descriptors.get(client, -1)))
            if self._client_of(sock) != client:
                raise ConnectionError
            on_failure.pop_all()
        return sock

    def _client_of(self, sock: socket.socket) -> ClientAddress | None:
        if sock.family not in (socket.AF_INET, socket.AF_INET6):
            return None
        if sock.getsockname()[1] != self._port:
            return None
        host, port = sock.getpeername()[:2]
        return _plain_address(host), port


class UnreadResponses(ReplyAccount):
    """Counts one call's unread responses against --max-buffered-bytes.

    The response that is being written counts twice, since grpcio copies it.
    """

    def __init__(self, budget: BufferBudget, connections: GrpcConnections, context: Any) -> None:
        super().__init__(budget)
        self.on_drop: Callable[[], None] | None = None  # Frees responses not yet given to grpcio.
        self._connections = connections
        self._context = context
        self._writing = False
        self._since_s = 0.0  # When the client last made progress, or the first response was added.

    def add(self, size_bytes: int) -> None:
        if not self._size_bytes:
            self._since_s = monotonic()
        super().add(size_bytes)

    def begin_write(self, size_bytes: int) -> None:
        """Call this before giving grpcio a response that was counted with `add`."""
        self._writing, self._since_s = True, monotonic()
        self.add(size_bytes)

    def end_write(self, size_bytes: int) -> None:
        self._writing, self._since_s = False, monotonic()
        self.remove(2 * size_bytes)

    def waited_s(self) -> float:
        waited_s = monotonic() - self._since_s
        if self._writing and STALLED_AFTER_S <= waited_s < MAX_WRITE_S:
            since_sent_s = self._connections.since_sent_s(address_of(self._context))
            return waited_s if since_sent_s is None else min(waited_s, since_sent_s)
        return waited_s

    def drop(self) -> None:
        if self._writing:
            self._connections.close(address_of(self._context))
        if self.on_drop is not None:
            self.on_drop()

    def close(self) -> None:
        super().close()
        self.on_drop = None  # It would keep the stream alive, in a cycle.


MakeUnreadResponses = Callable[[Any], UnreadResponses]  # Takes a call's context.


def _duplicate_socket(descriptor: int) -> socket.socket:
    """Duplicate a socket's descriptor. Raises `OSError` if it is not a socket."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):  # Closing a file's copy drops its locks.
        raise OSError(errno.ENOTSOCK, os.strerror(errno.ENOTSOCK))
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _plain_address(host: str) -> str:
    """Drop an address's zone and IPv4 mapping, so that grpcio's form equals a socket's."""
    host = host.partition("%")[0]
    return host.removeprefix("::ffff:") if "." in host else host
