"""Reserving the gRPC port, in spite of SO_REUSEPORT."""

import socket
from contextlib import ExitStack

import pytest

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.sockets import grpc_port
from tests.support.server import HOST


@pytest.fixture
def reserve():
    with ExitStack() as stack:

        def reserve(**fields):
            held, settings = grpc_port.reserve_grpc_port(Settings(http_address=HOST, **fields))
            for sock in held.values():
                stack.enter_context(sock)
            return settings

        yield reserve


def frontend(port=0):
    return socket.create_server((HOST, port), reuse_port=True)


def test_frontends_can_share_a_picked_port_on_the_http_address(reserve):
    settings = reserve(grpc_port=0)
    assert (settings.allow_grpc, settings.grpc_address) == (True, HOST)
    with frontend(settings.grpc_port) as one, frontend(settings.grpc_port) as other:
        assert one.getsockname() == other.getsockname()


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False)])
def test_a_second_server_is_noticed_unless_both_share(reserve, first, second):
    port = reserve(grpc_port=0, reuse_grpc_port=first).grpc_port
    with frontend(port), pytest.raises(ShoalError, match=f"{port}: Address already in use"):
        reserve(grpc_port=port, reuse_grpc_port=second)


def test_a_second_server_is_noticed_before_the_first_listens(reserve):
    port = reserve(grpc_port=0).grpc_port
    with pytest.raises(ShoalError, match="in use"):
        reserve(grpc_port=port)


def test_servers_that_both_say_so_share_a_port(reserve):
    port = reserve(grpc_port=0, reuse_grpc_port=True).grpc_port
    with frontend(port):
        assert reserve(grpc_port=port, reuse_grpc_port=True).grpc_port == port


def test_a_default_port_that_is_taken_is_an_error(reserve, monkeypatch):
    with frontend() as stranger:
        monkeypatch.setattr(grpc_port, "DEFAULT_PORT", stranger.getsockname()[1])
        with pytest.raises(ShoalError, match=r"in use.*--allow-grpc=false"):
            reserve()
        assert reserve(allow_grpc=False).allow_grpc is False
    with pytest.raises(ShoalError, match="it is the --agent-port"):
        reserve(agent_port=grpc_port.DEFAULT_PORT)
    assert reserve().grpc_port == grpc_port.DEFAULT_PORT
