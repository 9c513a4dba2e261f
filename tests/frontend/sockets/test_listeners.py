"""Binding the ports that systemd has not passed."""

import socket
from contextlib import ExitStack

import pytest

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.sockets import services
from shoal.frontend.sockets.listeners import bind_listeners
from tests.support.server import HOST


@pytest.fixture
def bind():
    """Bind gRPC's port on loopback, and the others only if `fields` turn them on."""
    with ExitStack() as stack:

        def bind(**fields):
            fields = {"allow_http": False, "allow_metrics": False} | fields
            listeners, settings = bind_listeners(Settings(http_address=HOST, **fields))
            for sock in listeners.values():
                stack.enter_context(sock)
            return listeners, settings

        yield bind


def test_grpc_alone_listens_on_a_picked_port_of_the_http_address(bind):
    listeners, settings = bind(grpc_port=0)
    assert (list(listeners), settings.allow_grpc) == (["grpc"], True)
    with socket.create_connection((HOST, settings.grpc_port)), listeners["grpc"].accept()[0] as far:
        assert far.getsockname() == (HOST, settings.grpc_port)


def test_grpc_may_have_an_address_of_its_own(bind):
    listeners, settings = bind(grpc_address="127.0.0.2", grpc_port=0)
    assert listeners["grpc"].getsockname() == ("127.0.0.2", settings.grpc_port)


def test_grpc_is_not_bound_where_it_would_bypass_a_guard(bind):
    listeners, settings = bind(allow_http=True, http_port=0, grpc_port=0, http_use_ssl=True)
    assert (list(listeners), settings.allow_grpc) == (["http"], False)


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False)])
def test_a_second_server_is_noticed_unless_both_share(bind, first, second):
    port = bind(grpc_port=0, reuse_grpc_port=first)[1].grpc_port
    with pytest.raises(ShoalError, match=f"{port}: Address already in use"):
        bind(grpc_port=port, reuse_grpc_port=second)


def test_servers_that_both_say_so_share_a_port(bind):
    port = bind(grpc_port=0, reuse_grpc_port=True)[1].grpc_port
    assert bind(grpc_port=port, reuse_grpc_port=True)[1].grpc_port == port


def test_a_default_port_that_is_taken_is_an_error(bind, monkeypatch):
    with socket.create_server((HOST, 0)) as stranger:
        port = stranger.getsockname()[1]
        monkeypatch.setattr(services, "DEFAULT_PORT", port)
        with pytest.raises(ShoalError, match=r"in use.*--allow-grpc=false"):
            bind()
        assert bind(allow_grpc=False)[1].allow_grpc is False
    assert bind()[1].grpc_port == port


@pytest.mark.parametrize("service", ["agent", "http", "metrics"])
def test_grpc_cannot_have_another_services_port_even_on_another_address(bind, monkeypatch, service):
    with socket.create_server((HOST, 0)) as finder:
        port = finder.getsockname()[1]
    monkeypatch.setattr(services, "DEFAULT_PORT", port)
    allowed = {"allow_http": service == "http", "allow_metrics": service == "metrics"}
    with pytest.raises(ShoalError, match=f"port {port}: it is the --{service}-port"):
        bind(grpc_address="127.0.0.2", **allowed, **{f"{service}_port": port})
