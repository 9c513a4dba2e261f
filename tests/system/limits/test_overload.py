"""More requests, bytes and connections than there is room for, each of them well-formed."""

import json
import signal
import threading
from collections import Counter
from contextlib import ExitStack

import pytest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from shoal.frontend.buffers import DEFAULT_BYTES
from shoal.frontend.grpc.stream import MAX_REQUESTS
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES
from shoal.frontend.scheduler_client.session import MAX_BACKLOG_BYTES
from tests.support.clients.grpc_calls import channel
from tests.support.clients.raw_http import LIVE, Client, head, post, post_binary
from tests.support.server import LIMIT_S, tensor, wait_for
from tests.support.servers.frontend_models import Gate
from tests.support.servers.grpc_models import gated as grpc_request
from tests.system.limits.capped_server import BODY_BYTES, FULL_SIZE, MIB, capped_server, within

pytestmark = pytest.mark.slow

GATED = "/v2/models/gated/infer"
CONNECTIONS = 10_000 if FULL_SIZE else 600
QUEUE_SIZE = 4096 if FULL_SIZE else 400
SHM_BYTES = 128 * MIB
QUEUE_BYTES = SHM_BYTES // 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--http-max-connections={CONNECTIONS}", f"--max-queue-size={QUEUE_SIZE}"]
    flags.append(f"--shm-budget={SHM_BYTES}")
    with capped_server(tmp_path_factory.mktemp("overload"), *flags, datatypes=["UINT8"]) as server:
        yield server


@pytest.fixture
def connect(server):
    with ExitStack() as clients:
        yield lambda first=b"": clients.enter_context(Client(server, first))


def with_parameter(size_bytes):
    body = {"inputs": [tensor("x", "UINT8", [1], [1])], "parameters": {"p": "a" * size_bytes}}
    return post(GATED, json.dumps(body).encode())


def queue_behind_one(server, connect, request, count, room):
    """Send `count` requests to a busy model. `room` must be answered, and the rest refused."""

    def refusals():
        return sum(n for name, n in server.metrics().items() if name.startswith("shoal_refusals"))

    def send():
        client = connect(request)
        if len(request) > MIB // 2:  # Or they pile up before the queue, which has another limit.
            server.statistics("gated")
        return client

    before = refusals()
    with Gate(server) as gate:
        running = connect(post_binary(GATED, "x", b"\1", id="running"))
        wait_for(lambda: gate.calls, "the first request to run")
        clients = [send() for _ in range(count)]
        wait_for(lambda: refusals() - before == count - room, "the refusals")
        gate.wait_for_queue(room)
        assert server.shared_bytes() <= SHM_BYTES
    statuses = Counter(client.reply().status for client in (running, *clients))
    assert statuses == {200: room + 1, 503: count - room}


def test_a_queue_takes_as_many_requests_as_its_limit(server, connect):
    with within(server, QUEUE_SIZE * 16_000):
        queue_behind_one(
            server, connect, post_binary(GATED, "x", b"\1"), QUEUE_SIZE + 50, QUEUE_SIZE
        )


@pytest.mark.parametrize("where", ["tensor", "parameter"])
def test_a_queue_takes_as_many_bytes_as_its_limit(server, connect, where):
    size_bytes = MIB - 1000
    request = post_binary(GATED, "x", bytes(size_bytes))
    if where == "parameter":
        request = with_parameter(size_bytes)
    with within(server, 3 * QUEUE_BYTES):
        queue_behind_one(server, connect, request, 50, QUEUE_BYTES // size_bytes)


def test_large_parameters_that_outrun_the_scheduler_are_refused(server, connect):
    request = with_parameter(MIB - 1000)
    with within(server, 3 * MAX_BACKLOG_BYTES):
        assert connect(request).reply().status == 200  # Now the frontend has a segment.
        server.process.send_signal(signal.SIGSTOP)
        try:
            first, *_, last = (connect(request) for _ in range(MAX_BACKLOG_BYTES // MIB + 30))
            refusal = last.reply()
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert first.reply().status == 200
    assert refusal.status == 503
    assert "large parameters" in refusal.error


def test_connections_beyond_the_limit_push_out_those_with_unfinished_heads(server, connect):
    unfinished = head("/v2", "Padding: " + "a" * (MAX_HEAD_BYTES - 100), method="GET")[:-4]
    with within(server, CONNECTIONS * 3 * MAX_HEAD_BYTES):
        oldest, *_, newest = (connect(unfinished) for _ in range(CONNECTIONS + 50))
        assert oldest.rest() == b""
        newest.send(b"\r\n\r\n")
        assert newest.reply().status == 200


def test_unfinished_bodies_share_one_budget(server, connect):
    almost = head(GATED, f"Content-Length: {BODY_BYTES}") + bytes(BODY_BYTES - 1)
    room = DEFAULT_BYTES // BODY_BYTES
    with within(server, DEFAULT_BYTES + BODY_BYTES):
        clients = [connect(almost) for _ in range(room + 4)]
        refusal = clients[-1].reply()
        for client in clients:
            client.close()
    assert refusal.status == 503
    assert "too many large requests are arriving at once" in refusal.error


@pytest.mark.parametrize(
    "request_", [LIVE, post_binary("/v2/models/UINT8/infer", "INPUT0", bytes(100_000))], ids=len
)
def test_a_client_that_pipelines_and_never_reads_is_made_to_wait(server, connect, request_):
    burst = request_ * (MIB // len(request_))
    client = connect()
    with within(server, 8 * MIB):
        client.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(1000):
                client.send(burst)
        client.socket.settimeout(LIMIT_S)
        assert client.reply().status == 200
        client.close()


def test_a_grpc_stream_that_outruns_its_model_is_read_no_further(server):
    """The client sends far more requests than the queue holds, and reads none of the refusals."""
    request, sent, stalled = grpc_request("", 10_000), Counter(), threading.Event()

    def requests():
        while not stalled.is_set():
            sent["requests"] += 1
            yield request

    def has_stalled():
        before = sent["requests"]
        return not stalled.wait(0.3) and sent["requests"] == before >= MAX_REQUESTS

    with within(server, 48 * MIB), Gate(server) as gate, channel(server.grpc_url) as own:
        call = GRPCInferenceServiceStub(own).ModelStreamInfer(requests(), timeout=LIMIT_S)
        wait_for(has_stalled, "the client to be held up")
        stalled.set()
        assert call.cancel()
        gate.wait_for_queue(0)
