"""More gRPC connections and calls than a frontend has room for."""

from contextlib import ExitStack, closing

import pytest

from shoal.frontend.grpc.transport.carrier import MAX_OPEN_CALLS
from tests.support.clients import http2
from tests.support.clients.grpc_calls import SERVICE, answers
from tests.support.server import in_thread, wait_for
from tests.system.limits.capped_server import FULL_SIZE, capped_server, within

pytestmark = pytest.mark.slow

CONNECTIONS = 10_000 if FULL_SIZE else 600
CALLS = 2 * MAX_OPEN_CALLS if FULL_SIZE else 4000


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


def test_connections_stay_within_the_limit(server):
    attempts = range(CONNECTIONS * 5 // 4)  # Enough to fill every listener's share.
    with within(server, CONNECTIONS * 32_000), ExitStack() as stack:
        accepted = sum(is_accepted(stack.enter_context(connect(server))) for _ in attempts)
        (frontend,) = server.frontends()
        kept = [one for one in frontend.net_connections() if one.laddr.port == server.grpc_port]
        assert sum(one.status == "ESTABLISHED" for one in kept) <= CONNECTIONS
    assert accepted >= CONNECTIONS  # More, if the first were idle for long enough to make way.
    wait_for(lambda: answers(server.grpc_url), "room for a connection")


def test_each_call_of_a_burst_ends_and_none_within_the_limit_is_cancelled(server):
    streams = range(1, 2 * CALLS, 2)
    burst = b"".join(http2.empty_call(stream, f"{SERVICE}/ServerLive") for stream in streams)
    within_limit = streams[:MAX_OPEN_CALLS]
    wait_for(lambda: answers(server.grpc_url), "room for a connection")
    with within(server, len(within_limit) * 32_000), connect(server) as connection:
        assert is_accepted(connection)
        sending = in_thread(connection.socket.sendall, burst)
        frames = connection.frames_until_ended(streams)
        answered = {frame.stream for frame in frames if frame.kind == http2.DATA}
        sending.result()
    assert answered >= set(within_limit)
