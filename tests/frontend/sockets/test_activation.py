"""Which of the sockets that systemd passes serves HTTP, which gRPC, and which metrics."""

import socket
from contextlib import ExitStack
from functools import partial

import pytest

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.sockets import activation
from shoal.frontend.sockets.listeners import bind_listeners
from shoal.linux.systemd import PassedSocket
from tests.support.server import HOST

LocalSettings = partial(Settings, http_address=HOST, allow_grpc=False)


@pytest.fixture
def sockets():
    with ExitStack() as stack:
        yield [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(3)]


def port(sock):
    return sock.getsockname()[1]


@pytest.mark.parametrize(
    ("names", "wanted", "expected", "warnings"),
    [  # `wanted` and `expected` are the sockets for HTTP and metrics. The third is not passed.
        (["unit", "unit"], (0, 1), (0, 1), 0),
        (["unit", "unit"], (1, 0), (1, 0), 0),
        (["", ""], (2, 2), (0, 1), 2),
        (["unit", "unit"], (2, 0), (1, 0), 1),
        (["metrics", "http"], (0, 1), (1, 0), 2),
        (["metrics", "unit"], (0, 1), (1, 0), 2),
    ],
)
def test_sockets_are_told_apart(sockets, monkeypatch, names, wanted, expected, warnings):
    logged = []
    monkeypatch.setattr(activation.logger, "warning", lambda *line: logged.append(line))
    http, metrics = (port(sockets[index]) for index in wanted)
    given = LocalSettings(http_port=http, metrics_port=metrics)
    listeners, settings = bind_listeners(given, list(map(PassedSocket, names, sockets)))
    assert listeners == {"http": sockets[expected[0]], "metrics": sockets[expected[1]]}
    assert [settings.http_port, settings.metrics_port] == [port(sockets[one]) for one in expected]
    assert len(logged) == warnings


def test_a_service_without_a_socket_binds_its_own(sockets):
    given = LocalSettings(http_port=0, metrics_port=0)
    listeners, settings = bind_listeners(given, [PassedSocket("unit", sockets[0])])
    with listeners["metrics"] as metrics:
        assert (listeners["http"], settings.metrics_port) == (sockets[0], port(metrics))


def test_the_socket_of_a_service_that_is_off_serves_nothing_else(sockets):
    given = LocalSettings(http_port=0, allow_metrics=False)
    listeners, _ = bind_listeners(given, [PassedSocket("unit", sock) for sock in sockets[:2]])
    assert (listeners, sockets[1].fileno()) == ({"http": sockets[0]}, -1)


@pytest.mark.parametrize(
    ("name", "service", "fields"),
    [
        ("unit", "http", {}),
        ("grpc", "grpc", {"allow_grpc": True}),
        ("grpc", "grpc", {"allow_grpc": True, "http_address": "0.0.0.0", "grpc_address": HOST}),
    ],
)
def test_a_socket_that_is_open_to_more_than_the_settings_allow_is_refused(
    sockets, name, service, fields
):
    class Everywhere(socket.socket):
        def getsockname(self):
            return "0.0.0.0", super().getsockname()[1]

    settings = LocalSettings(allow_http=service == "http", allow_metrics=False, **fields)
    sock = Everywhere(fileno=sockets[0].dup().detach())
    with sock, pytest.raises(ShoalError, match=f"keep {service} to {HOST}"):
        bind_listeners(settings, [PassedSocket(name, sock)])


def test_a_port_may_have_several_addresses(sockets):
    given = LocalSettings(http_port=0, allow_metrics=False)
    with socket.create_server(("127.0.0.2", port(sockets[0]))) as second:
        listeners, _ = bind_listeners(
            given, [PassedSocket("", sockets[0]), PassedSocket("", second)]
        )
        assert listeners == {"http": sockets[0], "http 2": second}


def test_sockets_that_cannot_be_served_are_refused(sockets):
    settings = LocalSettings(http_port=0, metrics_port=0)
    with pytest.raises(ShoalError, match="empty ListenStream="):
        bind_listeners(settings, [PassedSocket("unit", sock) for sock in sockets])
    with socket.socket(socket.AF_UNIX) as other, pytest.raises(ShoalError, match="listen for TCP"):
        bind_listeners(settings, [PassedSocket("unit", other)])


def unnamed(sockets):
    return [PassedSocket("unit", sock) for sock in sockets]


@pytest.mark.parametrize("by", ["name", "port"])
@pytest.mark.parametrize("position", range(3))
def test_grpcs_socket_is_found_wherever_it_comes(sockets, by, position):
    passed = unnamed(sockets)
    grpc = sockets.pop(position)
    if by == "name":
        passed[position] = PassedSocket("grpc", grpc)
    grpc_port = port(grpc) if by == "port" else 0
    given = LocalSettings(http_port=0, metrics_port=0, allow_grpc=None, grpc_port=grpc_port)
    listeners, settings = bind_listeners(given, passed)
    assert listeners == {"http": sockets[0], "grpc": grpc, "metrics": sockets[1]}
    assert (settings.allow_grpc, settings.grpc_port) == (True, port(grpc))


@pytest.mark.parametrize("allow_http", [True, False])
@pytest.mark.parametrize("allow_metrics", [True, False])
def test_grpc_binds_its_own_port_beside_a_unit_with_two(sockets, allow_http, allow_metrics):
    theirs = [port(sock) for sock in sockets[:2]]
    allowed = {"allow_http": allow_http, "allow_metrics": allow_metrics, "allow_grpc": True}
    given = LocalSettings(http_port=0, metrics_port=0, grpc_port=0, **allowed)
    listeners, settings = bind_listeners(given, unnamed(sockets[:2]))
    with listeners["grpc"] as grpc:
        assert grpc not in sockets
        assert settings.grpc_port == port(grpc)
    assert settings.http_port == (theirs[0] if allow_http else 0)
    assert settings.metrics_port == (theirs[1] if allow_metrics else 0)


def test_the_http_port_is_not_taken_for_grpc(sockets):
    both = {"http_port": port(sockets[0]), "grpc_port": port(sockets[0])}
    given = LocalSettings(allow_grpc=True, allow_metrics=False, **both)
    with pytest.raises(ShoalError, match="Address already in use; see --grpc-address"):
        bind_listeners(given, unnamed(sockets[:1]))


def test_nothing_answers_on_grpcs_socket_while_grpc_is_off(sockets):
    given = LocalSettings(http_port=0, metrics_port=0, grpc_port=port(sockets[1]))
    listeners, settings = bind_listeners(given, unnamed(sockets))
    assert listeners == {"http": sockets[0], "metrics": sockets[2]}
    assert (settings.allow_grpc, sockets[1].fileno()) == (False, -1)


def test_metrics_may_have_grpcs_port_while_grpc_is_off(sockets):
    given = LocalSettings(http_port=0, metrics_port=0, grpc_port=port(sockets[1]))
    listeners, _ = bind_listeners(given, unnamed(sockets[:2]))
    assert listeners == {"http": sockets[0], "metrics": sockets[1]}


def test_a_third_socket_that_is_not_on_grpcs_port_is_refused(sockets):
    given = LocalSettings(http_port=0, metrics_port=0, allow_grpc=True, grpc_port=1)
    with pytest.raises(ShoalError, match="port 1 for gRPC; run `shoal systemd install`"):
        bind_listeners(given, unnamed(sockets))


def test_sockets_with_different_names_cannot_share_a_port(sockets):
    with socket.create_server(("127.0.0.2", port(sockets[0]))) as second:
        passed = [PassedSocket("http", sockets[0]), PassedSocket("grpc", second)]
        with pytest.raises(ShoalError, match="named http and grpc have one port"):
            bind_listeners(LocalSettings(allow_grpc=True), passed)
