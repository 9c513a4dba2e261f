"""One frontend's gRPC server, on that frontend's event loop.

grpcio cannot take a socket, so each frontend listens on the port by itself, with SO_REUSEPORT.
This module may be imported before the fork, but nothing in it may be called until after.
"""

import asyncio
import logging
from functools import partial
from typing import Final

import grpc

from shoal.config.server.settings import Settings
from shoal.frontend.buffers import BufferBudget
from shoal.frontend.grpc.calls import CallWrapper
from shoal.frontend.grpc.connections import GrpcConnections, UnreadResponses
from shoal.frontend.grpc.heap import trim_when_idle
from shoal.frontend.grpc.services import GrpcServices
from shoal.frontend.grpc.threads import starting_sched_batch_threads
from shoal.frontend.inference.service import Inference
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.security.credentials import Credentials, Pems
from shoal.frontend.security.tls import HANDSHAKE_LIMIT_S
from shoal.frontend.sockets.grpc_port import endpoint
from shoal.linux.heap import share_one_heap

# Calls that have arrived but that Python has not yet seen. gRPC's own limit, of 1000, would
# cancel part of a burst that the queues have room for.
MAX_WAITING_CALLS: Final = 32768

# A grpcio server accepts one new call for each trip through its polling thread. Several servers on
# one port accept several calls in one turn of the loop, and those reach the scheduler in one write.
# With 64 connections, eight servers need about a third less CPU time for a tiny request than one.
_MAX_SERVERS: Final = 8
# The connection limit is divided among the servers. The kernel would fill smaller shares unevenly.
_MIN_CONNECTIONS_PER_SERVER: Final = 1000
_LULL_S: Final = 0.1  # When stopping, this long without a new call means that clients are waiting.
_MAX_LULL_WAIT_S: Final = 1.0
_GOAWAY_S: Final = 0.02  # The time that gRPC's threads are given to send GOAWAY.
_MAX_INT32: Final = 2**31 - 1
_LEVELS: Final = ("none", "low", "medium", "high")  # In the order of gRPC's numbers.


class GrpcServer:
    """Runs several grpcio servers on the gRPC port, and stops them without losing a call."""

    def __init__(
        self,
        settings: Settings,
        credentials: Credentials,
        link: SchedulerLink,
        inference: Inference,
        budget: BufferBudget,
        connections: GrpcConnections,
    ) -> None:
        self._settings = settings
        self._tls = credentials.grpc_tls
        self._calls = CallWrapper(settings, credentials.grpc_access, connections.calls)
        self._services = GrpcServices(
            settings,
            link,
            inference,
            partial(UnreadResponses, budget, connections),
            connections.calls,
        )
        count = min(connections.limit // _MIN_CONNECTIONS_PER_SERVER or 1, _MAX_SERVERS)
        options = list(_options(settings, connections.limit // count).items())
        share_one_heap()
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        with starting_sched_batch_threads():
            self._servers = [grpc.aio.server(options=options) for _ in range(count)]
        self._services.register(self._servers, self._calls)
        self._trimming = asyncio.create_task(trim_when_idle(lambda: self._calls.begun))
        self._sweeping = asyncio.create_task(connections.keep_room())
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        address = endpoint(self._settings.grpc_address, self._settings.grpc_port or 0)
        for server in self._servers:
            if self._tls is None:
                server.add_insecure_port(address)
            else:
                server.add_secure_port(address, _secured(self._tls))
            await server.start()

    def stop(self) -> asyncio.Task[None]:
        """Take no more calls, and finish those that have begun. This may be called again."""
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._stop())
        return self._stopping

    async def _stop(self) -> None:
        """gRPC cancels any call that crosses its GOAWAY, and cannot send one before it stops.

        So replies are held back until the clients, which wait for them, have fallen silent. They
        then hear GOAWAY before the replies, and make their next calls on another connection.
        """
        loop, calls = asyncio.get_running_loop(), self._calls
        limit_s, started_s = self._settings.exit_timeout_secs, loop.time()
        self._trimming.cancel()
        self._sweeping.cancel()
        goaway_sent = asyncio.Event()
        calls.delay_endings(until=goaway_sent)
        seen = 0
        while seen != calls.begun and loop.time() - started_s < min(_MAX_LULL_WAIT_S, limit_s / 4):
            seen = calls.begun
            await asyncio.sleep(_LULL_S)
        grace_s = max(started_s + limit_s - loop.time(), 0)
        stopped = asyncio.gather(*(server.stop(grace_s) for server in self._servers))
        await asyncio.wait([stopped], timeout=_GOAWAY_S)
        goaway_sent.set()
        self._services.stopping()
        await stopped


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpcio logs a traceback whenever a connection ends in the middle of a response."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _secured(pems: Pems) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials([(pems.key, pems.chain)], pems.roots, bool(pems.roots))


def _options(settings: Settings, max_connections: int) -> dict[str, int]:
    """Return grpcio's channel arguments for one server."""
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_receive_message_length": min(settings.http_max_input_size, _MAX_INT32),
        "grpc.max_send_message_length": -1,
        "grpc.max_metadata_size": MAX_HEAD_BYTES,
        "grpc.absolute_max_metadata_size": MAX_HEAD_BYTES,
        "grpc.max_allowed_incoming_connections": max_connections,
        "grpc.server_handshake_timeout_ms": int(HANDSHAKE_LIMIT_S * 1000),
        "grpc.server.max_pending_requests": MAX_WAITING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": MAX_WAITING_CALLS,
        "grpc.enable_channelz": 0,
        "grpc.keepalive_time_ms": settings.grpc_keepalive_time,
        "grpc.keepalive_timeout_ms": settings.grpc_keepalive_timeout,
        "grpc.keepalive_permit_without_calls": int(settings.grpc_keepalive_permit_without_calls),
        "grpc.http2.max_pings_without_data": settings.grpc_http2_max_pings_without_data,
        "grpc.http2.min_ping_interval_without_data_ms": (
            settings.grpc_http2_min_recv_ping_interval_without_data
        ),
        "grpc.http2.max_ping_strikes": settings.grpc_http2_max_ping_strikes,
    }
    unless_zero = {
        # Since gRPC 1.59 it is this that limits the wait for a keep-alive ping's answer.
        "grpc.http2.ping_timeout_ms": settings.grpc_keepalive_timeout,
        "grpc.max_connection_age_ms": settings.grpc_max_connection_age,
        "grpc.max_connection_age_grace_ms": settings.grpc_max_connection_age_grace,
        # A level, unlike an algorithm, is matched to what each client accepts.
        "grpc.default_compression_level": _LEVELS.index(
            settings.grpc_infer_response_compression_level
        ),
    }
    return options | {name: value for name, value in unless_zero.items() if value}
