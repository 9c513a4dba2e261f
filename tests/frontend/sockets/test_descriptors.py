"""Idle connections cannot take the descriptors that health checks, metrics and segments need."""

import socket
from contextlib import ExitStack

import pytest

from shoal.config.server.settings import Settings
from shoal.frontend.sockets.descriptors import connection_limits
from tests.frontend.sized import grpc_request, infer_request, write_sized_models
from tests.support.clients import http2
from tests.support.clients.certificates import Certificates
from tests.support.clients.grpc_calls import answers, channel, infer
from tests.support.clients.raw_http import exchange
from tests.support.server import HOST, Server, wait_for

DESCRIPTORS = 200


@pytest.mark.parametrize(
    ("descriptors", "grpc", "limits"),
    [
        (65536, True, (10_000, 10_000)),
        (1024, True, (512, 256)),
        (1024, False, (768, 0)),
        (256, True, (85, 43)),
    ],
)
def test_the_limits_leave_a_reserve(descriptors, grpc, limits):
    found = connection_limits(Settings(allow_grpc=grpc), descriptors)
    assert (found.http, found.grpc) == limits


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "TLS"])
def test_a_crowd_of_idle_connections_on_every_port_stops_nothing(tmp_path, tls):
    certificates = Certificates(tmp_path)
    server = Server(
        write_sized_models(tmp_path / "models"),
        *(certificates.flags() if tls else ()),
        tls=certificates.context() if tls else None,
        launcher=("prlimit", f"--nofile={DESCRIPTORS}"),
        grpc=True,
    )
    hello = http2.PREFACE + http2.ACKNOWLEDGEMENT
    with server, ExitStack() as crowd, channel(server.grpc_url) as watcher:
        watch = watcher.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(watch)
        for port in [server.grpc_port, server.port, server.metrics_port] * DESCRIPTORS:
            sock = crowd.enter_context(socket.create_connection((HOST, port)))
            sock.sendall(hello if port == server.grpc_port else b"")
        assert server.ready()
        assert server.metrics()["shoal_ready"] == 1
        assert len(exchange(server, infer_request(9 << 20)).body) > 9 << 20  # In a new segment.
        wait_for(lambda: answers(server.grpc_url), "an idle gRPC connection to make way")
        assert infer(watcher, grpc_request(2)) == "aa"
        assert watch.is_active()  # The oldest connection, but it has a call.
        watch.cancel()
        assert "Too many open files" not in server.log
