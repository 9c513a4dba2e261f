"""Pings, idleness and GOAWAY between a real server and real clients."""

import socket
import time
from collections import Counter
from contextlib import closing

import pytest

from tests.support.clients import http2
from tests.support.clients.grpc_calls import SERVICE, channel, outcome, sockets_of
from tests.support.server import HOST, LIMIT_S, Server, wait_for
from tests.support.servers.frontend_models import Gate, serving
from tests.support.servers.grpc_models import echo, gated, tensor, write_models

pytestmark = pytest.mark.slow

INFER = f"{SERVICE}/ModelInfer"
PERIOD_S = 0.002  # Of a load that does not wait for its replies.


def echo_of(size_bytes):
    return echo(tensor("UINT8", size_bytes), raw=[bytes(size_bytes)]).SerializeToString()


def established(server):
    (frontend,) = server.frontends()
    return {one.raddr for one in sockets_of(frontend, server.grpc_port, "ESTABLISHED")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, flag = tmp_path_factory.mktemp("server"), "--http-keep-alive-secs=1"
    with serving(folder, ["echo", "gated"], flag, grpc=True) as server:
        yield server


@pytest.mark.parametrize(
    "options", [[], [("grpc.keepalive_time_ms", 100)]], ids=["BDP", "keep-alive"]
)
def test_the_pings_of_a_busy_client_are_no_strikes(server, options):
    wait_for(lambda: not established(server), "earlier connections to close")
    with channel(server.grpc_url, None, options) as client:
        infer, data = client.unary_unary(INFER), echo_of(1 << 20)
        infer(data, timeout=LIMIT_S)
        before, until_s = established(server), time.monotonic() + 1
        while time.monotonic() < until_s:
            infer(data, timeout=LIMIT_S)
        assert established(server) == before


def test_a_client_that_pings_too_often_is_told_so(server):
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with channel(server.grpc_url, None, options) as client, Gate(server):
        status, details = outcome(client, "ModelInfer", gated("a").SerializeToString())
    assert (status, "too many pings" in details.lower().replace("_", " ")) == ("UNAVAILABLE", True)


def test_an_idle_connection_is_closed_and_its_channel_still_works(server):
    with channel(server.grpc_url) as client:
        assert outcome(client, "ServerLive")[0] == "OK"
        wait_for(lambda: not established(server), "the connection to close")
        assert outcome(client, "ServerLive")[0] == "OK"


def test_what_is_no_call_of_a_method_is_refused(server):
    with socket.create_connection((HOST, server.grpc_port), LIMIT_S) as sock:
        sock.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n")
        assert b"HTTP/1.1" not in b"".join(iter(lambda: sock.recv(4096), b""))
    with closing(http2.Client(server.grpc_port)) as client:
        unknown = client.call("/no/Such")
        page = client.start("/", metadata={":method": "GET"}, end=True)
        live = client.call(f"{SERVICE}/ServerLive")
        http2.run([client], lambda: unknown.closed and page.closed and live.closed)
    assert (unknown.status, page.fields[":status"], live.status) == ("UNIMPLEMENTED", "415", "OK")
    assert "/no/Such" in unknown.details


def at_a_fixed_rate(client, is_over):
    """Make calls without waiting for their replies, and count how they end."""
    infer, data, calls = client.unary_unary(INFER), echo_of(10), []
    deadline_s = time.monotonic() + LIMIT_S
    while not is_over(calls):
        assert time.monotonic() < deadline_s
        calls.append(infer.future(data, timeout=LIMIT_S))
        time.sleep(PERIOD_S)
    return Counter("OK" if one.code().name == "OK" else one.details() for one in calls)


def test_connections_grow_old_under_a_fixed_rate_and_lose_no_call(tmp_path):
    seen = set()

    def has_reconnected_often(calls):
        if len(calls) % 20 == 0:
            seen.update(established(server))
        return len(seen) > 5

    with (
        serving(tmp_path, ["echo"], "--grpc-max-connection-age=200", grpc=True) as server,
        channel(server.grpc_url, None, [("grpc.enable_retries", 0)]) as client,
    ):
        assert set(at_a_fixed_rate(client, has_reconnected_often)) == {"OK"}


def test_a_stop_under_a_fixed_rate_fails_only_calls_that_find_the_port_closed(tmp_path):
    def stop_meanwhile(calls):
        if len(calls) == 200:
            server.process.terminate()
        return server.process.poll() is not None

    with Server(write_models(tmp_path), grpc=True) as server, channel(server.grpc_url) as client:
        counts = at_a_fixed_rate(client, stop_meanwhile)
        assert (server.process.returncode, "Traceback" in server.log) == (0, False)
    assert counts.pop("OK") >= 200
    assert [details for details in counts if "failed to connect" not in details] == []
