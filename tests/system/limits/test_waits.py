"""Clients and models that outstay a limit on time. The flags and options shorten most limits."""

from contextlib import ExitStack, closing

import pytest

from tests.support.clients import http2
from tests.support.clients.grpc_calls import SERVICE
from tests.support.clients.wire import LIVE, Client, post_binary
from tests.support.server import Server, wait_for
from tests.support.servers import probes
from tests.support.servers.frontend_models import connections
from tests.support.servers.probes import (
    EXPLICIT,
    load,
    on_initialize,
    option,
    running_order,
    send,
    steady_calls,
    together,
)
from tests.system.limits.capped import CAPPED, FULL_SIZE, MIB, ONE_THREAD, capped_server, within

pytestmark = pytest.mark.slow
repository = probes.repository

CROWD = 2000 if FULL_SIZE else 200
REQUEST = post_binary("/v2/models/gated/infer", "x", bytes(1000))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--http-read-timeout-secs=2", "--http-keep-alive-secs=2"]
    with capped_server(tmp_path_factory.mktemp("waits"), *flags, datatypes=["UINT8"]) as server:
        yield server


def test_crowds_of_unfinished_requests_and_idle_connections_are_sent_away(server):
    firsts = {LIVE[:-1]: 408, REQUEST[:-1]: 408, LIVE: 200}
    with within(server, 3 * CROWD * 16_000), ExitStack() as crowd:
        clients = [
            (crowd.enter_context(Client(server, first)), status)
            for first, status in firsts.items()
            for _ in range(CROWD)
        ]
        for client, status in clients:
            assert client.reply().status == status
            assert client.rest() == b""


def test_a_crowd_that_never_greets_grpc_is_sent_away(server):
    with within(server, CROWD * 32_000), ExitStack() as crowd:
        silent = [
            crowd.enter_context(closing(http2.Connection(server.grpc_port))) for _ in range(CROWD)
        ]
        for connection in silent:
            first, *_ = connection.frames()  # Which end only when the server hangs up.
            assert first.kind == http2.SETTINGS


def test_a_crowd_of_grpc_calls_whose_requests_never_come_is_ended(server):
    streams = range(1, 2 * CROWD, 2)
    heads = b"".join(http2.call_head(one, f"{SERVICE}/ModelInfer") for one in streams)
    first = http2.PREFACE + http2.ACKNOWLEDGEMENT + heads
    with (
        within(server, CROWD * 48_000),
        closing(http2.Connection(server.grpc_port, first)) as client,
    ):
        frames = client.frames_until_ended(streams)
        ended = [frame.stream for frame in frames if http2.is_trailers(frame)]
    assert sorted(ended) == list(streams)


def test_clients_that_do_not_read_their_replies_are_dropped(server):
    size_bytes, count = 16 * MIB, 8  # More than the kernel buffers.
    request = post_binary(
        "/v2/models/UINT8/infer",
        "INPUT0",
        bytes(size_bytes),
        parameters={"binary_data_output": True},
    )
    with within(server, 3 * count * size_bytes), ExitStack() as crowd:
        clients = []
        for _ in range(count):
            clients.append(crowd.enter_context(Client(server, request)))
            assert clients[-1].peek().startswith(b"HTTP/1.1 200")
        ports = {client.socket.getsockname()[1] for client in clients}
        wait_for(
            lambda: ports.isdisjoint(one.raddr.port for one in connections(server)),
            "the frontend to drop them",
        )
        assert all(len(client.rest()) < size_bytes for client in clients)


def test_models_that_outstay_their_times_to_load_run_and_queue_cost_only_themselves(repository):
    hasty = "dynamic_batching { default_queue_policy { default_timeout_microseconds: 200000 } }"
    repository.add("endless", option("load_timeout_ms", 300), on_initialize("hang()"))
    repository.add("stuck", hasty + option("execution_timeout_ms", 5000)).add("other")
    flags = [EXPLICIT, "--load-model=stuck", "--load-model=other"]
    with Server(repository, *flags, launcher=CAPPED, env=ONE_THREAD) as server:
        with steady_calls(server, "other"):
            assert "shoal.load_timeout_ms" in load(server, "endless").error
        overrun = running_order(server, repository, "stuck", "hang")
        assert {reply.status for reply in together(server, "stuck", *[""] * 20)} == {503}
        assert "shoal.execution_timeout_ms" in overrun.result().error
        wait_for(lambda: send(server, "stuck").status == 200, "a new worker")
        assert len(repository.journal("other", "initialize")) == 1
