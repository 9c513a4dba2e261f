"""More gRPC connections and calls than a frontend has room for."""

import socket
from contextlib import ExitStack, closing

import grpc
import pytest

from shoal.frontend.grpc.transport.carrier import MAX_OPEN_CALLS
from shoal.frontend.grpc.transport.http2 import MAX_STREAMS
from tests.support.clients import http2
from tests.support.clients.grpc_calls import SERVICE, answers, channel, outcome, sockets_of
from tests.support.server import HOST, LIMIT_S, in_thread, wait_for
from tests.support.servers.frontend_models import Gate
from tests.support.servers.grpc_models import gated
from tests.system.limits.capped_server import FULL_SIZE, MIB, capped_server, within

pytestmark = pytest.mark.slow

CONNECTIONS = 10_000 if FULL_SIZE else 600
CALLS = 2 * MAX_OPEN_CALLS if FULL_SIZE else 4000
LIVE, INFER = f"{SERVICE}/ServerLive", f"{SERVICE}/ModelInfer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flag = f"--http-max-connections={CONNECTIONS}"
    with capped_server(tmp_path_factory.mktemp("grpc_overload"), flag) as server:
        yield server


def connect(server):
    return closing(http2.Connection(server.grpc_port, http2.PREFACE + http2.WIDE_WINDOW))


def is_accepted(connection):
    if accepted := next(connection.frames(), None) is not None:
        connection.socket.sendall(http2.ACKNOWLEDGEMENT)
    return accepted


def established(server):
    (frontend,) = server.frontends()
    return {one.raddr for one in sockets_of(frontend, server.grpc_port, "ESTABLISHED")}


def wait_until_read(connection):
    connection.socket.sendall(http2.frame(http2.PING, payload=bytes(8)))
    assert any(frame.kind == http2.PING for frame in connection.frames())


def test_connections_stay_within_the_limit(server):
    attempts = range(CONNECTIONS * 5 // 4)
    with within(server, CONNECTIONS * 32_000), ExitStack() as stack:
        accepted = sum(is_accepted(stack.enter_context(connect(server))) for _ in attempts)
        assert len(established(server)) <= CONNECTIONS
    assert accepted >= CONNECTIONS  # More, if the first were idle for long enough to make way.
    wait_for(lambda: answers(server.grpc_url), "room for a connection")


def test_a_port_that_silent_sockets_have_filled_admits_a_health_check(server):
    with ExitStack() as stack:
        for _ in range(CONNECTIONS + 50):
            last = stack.enter_context(socket.create_connection((HOST, server.grpc_port)))
        last.recv(1)
        assert all(answers(server.grpc_url, "/grpc.health.v1.Health/Check") for _ in range(5))


def test_each_call_of_a_burst_ends_and_none_within_the_limit_is_refused(server):
    streams = range(1, 2 * min(CALLS, MAX_STREAMS), 2)
    burst = b"".join(http2.empty_call(stream, LIVE) for stream in streams)
    wait_for(lambda: answers(server.grpc_url), "room for a connection")

    def count_answers():
        with connect(server) as connection:
            assert is_accepted(connection)
            sending = in_thread(connection.socket.sendall, burst)
            count = sum(one.kind == http2.DATA for one in connection.frames_until_ended(streams))
            sending.result()
        return count

    with within(server, min(CALLS, MAX_OPEN_CALLS) * 8000):
        clients = [in_thread(count_answers) for _ in range(CALLS // len(streams))]
        assert sum(client.result() for client in clients) >= min(CALLS, MAX_OPEN_CALLS)


def test_a_frontend_with_the_most_calls_refuses_more_but_serves_a_new_client(server):
    streams = range(1, 2 * MAX_STREAMS, 2)
    heads = b"".join(http2.call_head(stream, INFER) for stream in streams)
    with within(server, MAX_OPEN_CALLS * 2000), ExitStack() as stack:
        for _ in range(MAX_OPEN_CALLS // MAX_STREAMS):
            connection = stack.enter_context(connect(server))
            assert is_accepted(connection)
            connection.socket.sendall(heads)
            wait_until_read(connection)
        client = stack.enter_context(closing(http2.Client(server.grpc_port)))

        def is_refused():
            calls.append(client.start(INFER))
            return any(call.status == "UNAVAILABLE" for call in calls)

        calls = []
        http2.run([client], is_refused)
        assert answers(server.grpc_url)


def test_thousands_of_deadlines_that_expire_together_keep_their_connection(server):
    data = gated("late").SerializeToString()
    wait_for(lambda: not established(server), "the earlier connections to close")
    with channel(server.grpc_url) as client, within(server, 32 * MIB), Gate(server):
        assert outcome(client, "ServerLive")[0] == "OK"
        before = established(server)
        for _ in range(2):
            calls = [client.unary_unary(INFER).future(data, timeout=1.5) for _ in range(3000)]
            assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        client.unary_unary(LIVE)(b"", timeout=LIMIT_S)
        assert established(server) == before


def header_bombs():
    """Each call names a field of 4,000 bytes 15 times, and takes 30 bytes."""
    first = b"\x83\x86\x84\x41\1a\x40\1a\x7f\xa1\x1e" + b"a" * 4000
    blocks = [first] + [b"\x83\x86\x84\x01\1a" + b"\xbe" * 15] * (MAX_STREAMS - 1)
    return b"".join(
        http2.frame(http2.HEADERS, http2.END_HEADERS, 2 * index + 1, block)
        for index, block in enumerate(blocks)
    )


def on_many_streams(frames):
    return b"".join(http2.call_head(n, INFER) for n in range(1, 2 * MAX_STREAMS, 2)) + frames


FLOODS = {
    "header bombs": header_bombs,
    "GOAWAY": lambda: on_many_streams(http2.frame(http2.GOAWAY, payload=bytes(8)) * 60_000),
    "SETTINGS": lambda: on_many_streams(http2.frame(http2.SETTINGS, 0, 0, b"\0\4\0\1\0\0") * 900),
    "pings": lambda: http2.frame(http2.PING, payload=bytes(8)) * 60_000,
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_costly_frames_ends_its_connection(server, kind):
    data = FLOODS[kind]()
    with within(server, 160 * MIB), connect(server) as connection:
        assert is_accepted(connection)
        in_thread(connection.socket.sendall, data)
        assert not any(frame.kind == http2.DATA for frame in connection.frames())
    assert answers(server.grpc_url)
