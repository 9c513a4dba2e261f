"""Closing idle connections to a full gRPC port. Plain sockets stand in for grpcio's."""

import asyncio
import select
import socket
from contextlib import ExitStack

from shoal.frontend.grpc import connections
from tests.support.server import HOST, LIMIT_S


def test_a_port_that_silent_sockets_have_filled_gets_room_without_the_usual_wait(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_AFTER_S", 2 * LIMIT_S)

    async def sweep_until_one_is_closed(port, clients):
        sweeping = asyncio.create_task(
            connections.GrpcConnections(port, len(clients), lambda: 0, lambda: None).keep_room()
        )
        while not (closed := select.select(clients, [], [], 0)[0]):
            await asyncio.sleep(0.01)
        sweeping.cancel()
        return closed

    with ExitStack() as stack, socket.create_server((HOST, 0)) as listener:
        address, clients = listener.getsockname(), []
        for _ in range(16):
            clients.append(stack.enter_context(socket.create_connection(address)))
            stack.enter_context(listener.accept()[0])
        sweep = sweep_until_one_is_closed(address[1], clients)
        assert 1 <= len(asyncio.run(asyncio.wait_for(sweep, LIMIT_S))) <= 2
