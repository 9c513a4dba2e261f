"""How many connections a frontend keeps and for how long, and several frontends at once."""

import signal
from contextlib import ExitStack

import pytest

from tests.support.clients.raw_http import ECHO, LIVE, Client, exchange, integers, post, post_binary
from tests.support.server import wait_for
from tests.support.servers.frontend_models import Gate, connections, serving

LIMIT = 4
GATED = post_binary("/v2/models/gated/infer", "x", b"\1", id="gated")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--http-max-connections={LIMIT}", "--http-read-timeout-secs=1"]
    with serving(tmp_path_factory.mktemp("server"), ["echo", "gated"], *flags) as server:
        yield server


@pytest.fixture
def connect(server):
    with ExitStack() as clients:
        yield lambda first=b"": clients.enter_context(Client(server, first))
    wait_for(lambda: not connections(server), "every connection to close")


def test_silent_connections_make_way_for_new_ones(server, connect):
    silent = [connect() for _ in range(3 * LIMIT)]
    assert exchange(server, post(ECHO, integers(7))).outputs == {"out_INT32": [7]}
    assert [client.rest() for client in silent[: 2 * LIMIT]] == [b""] * 2 * LIMIT


def test_an_old_connection_in_use_outlives_a_newer_silent_one(server, connect):
    old, silent = connect(), connect()
    assert connect(LIVE[:-1]).reply().status == 408  # By now the server's clock has moved on.
    old.send(LIVE)
    assert old.reply().status == 200
    connect(), connect()
    assert silent.rest() == b""
    old.send(LIVE)
    assert old.reply().status == 200


def test_while_every_connection_waits_for_a_model_the_newest_makes_way(server, connect):
    with Gate(server) as gate:
        # Each is known to be accepted, and its second request follows the first without a gap.
        busy = []
        for _ in range(LIMIT):
            busy.append(connect(LIVE + GATED))
            assert busy[-1].reply().status == 200
        wait_for(lambda: gate.calls, "the first request to run")
        assert connect(LIVE).reply().status == 200
        reply = busy.pop().reply()
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert reply.error.startswith("too many connections (--http-max-connections)")
    assert [client.reply().status for client in busy] == [200] * (LIMIT - 1)
    assert server.metrics()['shoal_server_refusals_total{cause="connections"}'] == 1


@pytest.mark.slow
def test_a_newcomer_is_refused_if_no_model_has_a_backlog(tmp_path):
    with (
        serving(tmp_path, ["gated"], "--http-max-connections=1") as server,
        Gate(server) as gate,
        Client(server, GATED) as busy,
    ):
        wait_for(lambda: gate.calls, "the request to run")
        reply = exchange(server, LIVE)
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert reply.error == "too many connections (--http-max-connections)"
        gate.open()
        assert busy.reply().status == 200


def test_a_client_that_does_not_read_its_reply_is_dropped(server, connect):
    request = post_binary(ECHO, "UINT8", bytes(12 << 20), parameters={"binary_data_output": True})
    assert connect(request).peek().startswith(b"HTTP/1.1 200")
    wait_for(lambda: not connections(server), "the connection to be dropped")


def test_two_frontends_each_serve_and_share_their_counters(tmp_path):
    with serving(tmp_path, ["echo"], "--frontends=2") as server:
        wait_for(lambda: len(server.frontends()) == 2, "both frontends")
        for index, paused in enumerate(server.frontends()):
            paused.send_signal(signal.SIGSTOP)
            try:
                wait_for(lambda one=paused: one.status() == "stopped", "a frontend to pause")
                wait_for(server.ready, "the other frontend")
                assert server.post(ECHO, integers(index)).outputs == {"out_INT32": [index]}
                assert server.statistics("echo")["inference_count"] == index + 1
            finally:
                paused.send_signal(signal.SIGCONT)
