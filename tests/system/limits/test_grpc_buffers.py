"""Unfinished gRPC uploads and unread responses stay within --max-buffered-bytes."""

from contextlib import ExitStack, closing

import pytest
from tritonclient.grpc import service_pb2 as pb

from shoal.frontend.grpc.framing import field_head
from shoal.frontend.inference.uploads import MAX_ARENA_BYTES
from tests.support.clients import http2
from tests.support.clients.grpc_calls import SERVICE, channel
from tests.support.clients.raw_http import exchange, post_binary
from tests.support.server import LIMIT_S, in_thread
from tests.support.servers.grpc_models import gated
from tests.system.limits.capped_server import FULL_SIZE, MIB, capped_server, within

pytestmark = pytest.mark.slow

BUDGET_BYTES = (1024 if FULL_SIZE else 64) * MIB
SIZE_BYTES = BUDGET_BYTES // 16 - 1000  # Of each large message.
COUNT = 32
INFER, STREAM = f"{SERVICE}/ModelInfer", f"{SERVICE}/ModelStreamInfer"
ZEROS = bytes(MIB)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = f"--max-buffered-bytes={BUDGET_BYTES}", "--grpc-max-input-size=0"
    # Each request that has arrived waits for the model in shared memory.
    flags += (f"--shm-budget={6 * BUDGET_BYTES}",)
    with capped_server(tmp_path_factory.mktemp("buffers"), *flags, evaluators=["evaluator"]) as one:
        yield one


@pytest.fixture(autouse=True)
def _whole_budget_is_free_afterwards(server):
    yield
    size_bytes = BUDGET_BYTES - 1000
    start = pb.ModelInferRequest(model_name="absent").SerializeToString()
    start += field_head(7, size_bytes)  # An entry of `raw_input_contents`.
    with connect(server) as client:
        head = http2.prefix(len(start) + size_bytes) + start
        call = client.start(INFER, head, *zeros(size_bytes), end=True)
        http2.run([client], lambda: call.status)
    assert call.status == "NOT_FOUND", call.details


def connect(server):
    return closing(http2.Client(server.grpc_port))


def zeros(size_bytes):
    return [ZEROS] * (size_bytes // MIB) + [ZEROS[: size_bytes % MIB]]


def sum_over_grpc(client, data):
    reply = client.unary_unary(INFER)(data, timeout=LIMIT_S)
    return int.from_bytes(pb.ModelInferResponse.FromString(reply).raw_output_contents[0], "little")


def serve_honest_clients(server):
    with channel(server.grpc_url) as client:
        assert sum_over_grpc(client, gated("a", SIZE_BYTES).SerializeToString()) == SIZE_BYTES
    reply = exchange(server, post_binary("/v2/models/gated/infer", "x", b"\1" * SIZE_BYTES))
    assert reply.outputs == {"y": [SIZE_BYTES]}


@pytest.mark.parametrize("sent_bytes", [SIZE_BYTES - 1, 8192], ids=["at the end", "at the start"])
def test_stalled_uploads_stay_within_the_budget_and_stop_nobody(server, sent_bytes):
    honest_bytes = MAX_ARENA_BYTES + 3 * SIZE_BYTES  # Growth includes touched shared memory.
    with within(server, BUDGET_BYTES + honest_bytes), connect(server) as client:
        for _ in range(COUNT):
            client.start(INFER, http2.prefix(SIZE_BYTES), *zeros(sent_bytes))
        while client.unsent_bytes():
            serving = in_thread(serve_honest_clients, server)
            http2.run([client], serving.done)
            serving.result()
        serve_honest_clients(server)
        assert not client.lost


@pytest.mark.parametrize("connections", [1, COUNT])
def test_uploads_that_together_exceed_the_budget_all_succeed(server, connections):
    data = gated("a", SIZE_BYTES).SerializeToString()
    with within(server, BUDGET_BYTES + COUNT * SIZE_BYTES), ExitStack() as stack:
        clients = [stack.enter_context(channel(server.grpc_url)) for _ in range(connections)]
        calls = [in_thread(sum_over_grpc, one, data) for one in clients * (COUNT // connections)]
        assert [call.result() for call in calls] == [SIZE_BYTES] * COUNT


def test_a_declared_size_that_never_arrives_reserves_nothing_against_http(server):
    with within(server, 3 * SIZE_BYTES), connect(server) as client:
        client.start(INFER, http2.prefix(BUDGET_BYTES - 1000), bytes(8192))
        live = client.call(f"{SERVICE}/ServerLive")
        http2.run([client], lambda: live.closed and not client.unsent_bytes())
        reply = exchange(server, post_binary("/v2/models/gated/infer", "x", bytes(SIZE_BYTES)))
        assert reply.outputs == {"y": [0]}


@pytest.mark.parametrize("path", [INFER, STREAM])
def test_unread_responses_stay_within_the_budget_and_spare_their_connection(server, path):
    request = pb.ModelInferRequest(model_name="evaluator")
    tensor = request.inputs.add(name="text_input", datatype="BYTES", shape=[1])
    tensor.contents.bytes_contents.append(b"zeros('zeros', %d)" % SIZE_BYTES)
    data = request.SerializeToString()
    with within(server, BUDGET_BYTES + 4 * SIZE_BYTES), connect(server) as client:
        watch, unread = client.call("/grpc.health.v1.Health/Watch"), []
        for _ in range(COUNT):
            unread.append(client.call(path, data, reads=False))
            http2.run([client], lambda: unread[-1].fields)

        def is_served():
            with channel(server.grpc_url, None, [("grpc.max_receive_message_length", -1)]) as own:
                return own.unary_unary(INFER).future(data, timeout=LIMIT_S).code().name == "OK"

        http2.run([client], is_served)
        http2.run([client], lambda: any(call.reset == "ENHANCE_YOUR_CALM" for call in unread))
        live = client.call(f"{SERVICE}/ServerLive")
        http2.run([client], lambda: live.closed)
        assert (live.status, watch.closed) == ("OK", False)
