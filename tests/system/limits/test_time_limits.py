"""Clients and models that exceed a time limit. Flags and options shorten most of the limits."""

from contextlib import ExitStack, closing

import pytest

from tests.support.clients import http2
from tests.support.clients.grpc_calls import SERVICE
from tests.support.clients.raw_http import LIVE, Client, post_binary
from tests.support.server import Server, wait_for
from tests.support.servers.action_models import (
    EXPLICIT,
    load,
    on_initialize,
    option,
    send,
    send_together,
    start_action,
    steady_calls,
)
from tests.support.servers.frontend_models import connections
from tests.system.limits.capped_server import (
    CAPPED,
    FULL_SIZE,
    MIB,
    ONE_THREAD,
    capped_server,
    within,
)

pytestmark = pytest.mark.slow

CLIENTS = 2000 if FULL_SIZE else 200
REQUEST = post_binary("/v2/models/gated/infer", "x", bytes(1000))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--http-read-timeout-secs=2", "--http-keep-alive-secs=2"]
    with capped_server(tmp_path_factory.mktemp("waits"), *flags, datatypes=["UINT8"]) as server:
        yield server


def test_many_unfinished_requests_and_idle_connections_are_sent_away(server):
    firsts = {LIVE[:-1]: 408, REQUEST[:-1]: 408, LIVE: 200}
    with within(server, 3 * CLIENTS * 16_000), ExitStack() as stack:
        clients = [
            (stack.enter_context(Client(server, first)), status)
            for first, status in firsts.items()
            for _ in range(CLIENTS)
        ]
        for client, status in clients:
            assert client.reply().status == status
            assert client.rest() == b""


def test_many_clients_that_never_greet_grpc_are_sent_away(server):
    with within(server, CLIENTS * 32_000), ExitStack() as stack:
        silent = [
            stack.enter_context(closing(http2.Connection(server.grpc_port))) for _ in range(CLIENTS)
        ]
        for connection in silent:
            first, *_ = connection.frames()  # The frames end only when the server hangs up.
            assert first.kind == http2.SETTINGS


def test_many_grpc_calls_whose_requests_never_come_are_ended(server):
    streams = range(1, 2 * CLIENTS, 2)
    heads = b"".join(http2.call_head(one, f"{SERVICE}/ModelInfer") for one in streams)
    first = http2.PREFACE + http2.ACKNOWLEDGEMENT + heads
    with (
        within(server, CLIENTS * 48_000),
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
    with within(server, 3 * count * size_bytes), ExitStack() as stack:
        clients = []
        for _ in range(count):
            clients.append(stack.enter_context(Client(server, request)))
            assert clients[-1].peek().startswith(b"HTTP/1.1 200")
        ports = {client.socket.getsockname()[1] for client in clients}
        wait_for(
            lambda: ports.isdisjoint(one.raddr.port for one in connections(server)),
            "the frontend to drop them",
        )
        assert all(len(client.rest()) < size_bytes for client in clients)


def test_models_that_time_out_while_loading_running_or_queueing_harm_no_other(repository):
    hasty = "dynamic_batching { default_queue_policy { default_timeout_microseconds: 200000 } }"
    repository.add("endless", option("load_timeout_ms", 300), on_initialize("hang()"))
    repository.add("stuck", hasty + option("execution_timeout_ms", 5000)).add("other")
    flags = [EXPLICIT, "--load-model=stuck", "--load-model=other"]
    with Server(repository, *flags, launcher=CAPPED, env=ONE_THREAD) as server:
        with steady_calls(server, "other"):
            assert "shoal.load_timeout_ms" in load(server, "endless").error
        overrun = start_action(server, repository, "stuck", "hang")
        assert {reply.status for reply in send_together(server, "stuck", *[""] * 20)} == {503}
        assert "shoal.execution_timeout_ms" in overrun.result().error
        wait_for(lambda: send(server, "stuck").status == 200, "a new worker")
        assert len(repository.journal("other", "initialize")) == 1
