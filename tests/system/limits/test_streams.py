"""Streams that nobody reads, that never end, or that are too long to keep."""

import threading
from contextlib import contextmanager

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from shoal.frontend.buffers import DEFAULT_BYTES
from shoal.frontend.grpc.response import MAX_RESPONSE_BYTES
from shoal.frontend.grpc.stream import MAX_HELD_BYTES, MAX_REQUESTS
from shoal.frontend.openai.plain_text import MAX_WHOLE_BYTES
from shoal.ipc.credit import WINDOW_BYTES
from shoal.scheduler.core.instances.streams import MAX_STREAMS
from tests.support.clients.grpc_calls import channel
from tests.support.clients.raw_http import Client, post
from tests.support.server import LIMIT_S, wait_for
from tests.support.servers.action_models import wait_until_queued
from tests.support.servers.frontend_models import Gate
from tests.support.servers.grpc_models import gated
from tests.system.limits.capped_server import FULL_SIZE, MIB, capped_server, within

pytestmark = pytest.mark.slow

PIECE_BYTES = 64 << 10
SHARED_BYTES = 8 * MIB  # How far a thread that serves several streams may outrun a reader.
SOCKET_BYTES = 16 * MIB  # What the kernel may hold of a stream.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--shm-budget={(6144 if FULL_SIZE else 1024) * MIB}"]
    folder = tmp_path_factory.mktemp("streams")
    with capped_server(folder, *flags, evaluators=["streamer", "evaluator"]) as server:
        yield server


@contextmanager
def stub(server):
    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    with channel(server.grpc_url, None, options) as own:
        yield GRPCInferenceServiceStub(own)


def request(model, action):
    message = pb.ModelInferRequest(model_name=model)
    one = message.inputs.add(name="text_input", datatype="BYTES", shape=[1])
    one.contents.bytes_contents.append(action.encode())
    return message


def text_of(response):
    assert not response.error_message
    return response.infer_response.raw_output_contents[0][4:].decode()


def settled(count):
    """Return the value of `count()` once it has risen and then stopped changing."""

    def still():
        before = count()
        threading.Event().wait(0.3)
        return before == count() and before

    return wait_for(still, "the producer to be held up")


@pytest.fixture
def sent(server):
    path = server.folder / "sent"
    path.write_bytes(b"")
    return lambda: path.stat().st_size


@pytest.mark.parametrize("sender", ["in_background(flood, ", "flood("], ids=["thread", "execute"])
def test_a_model_waits_for_a_grpc_client_that_does_not_read(server, sent, sender):
    count = 100
    action = request("streamer", f"{sender}sender, {count}, {PIECE_BYTES})")
    with within(server, 4 * WINDOW_BYTES), stub(server) as own:
        call = own.ModelStreamInfer(iter([action]), timeout=LIMIT_S)
        assert WINDOW_BYTES <= (settled(sent) + 1) * PIECE_BYTES <= 2 * WINDOW_BYTES
        assert [len(text_of(response)) for response in call] == [PIECE_BYTES] * count


def test_a_model_waits_for_an_http_client_that_does_not_read(server, sent):
    body = b'{"text_input": "in_background(flood, sender, 10**9, %d)"}' % PIECE_BYTES
    endless = post("/v2/models/streamer/generate_stream", body)
    with within(server, 4 * WINDOW_BYTES), Client(server, endless) as client:
        assert WINDOW_BYTES <= (settled(sent) + 1) * PIECE_BYTES <= WINDOW_BYTES + SOCKET_BYTES
        assert client.reply(has_body=False).status == 200


def test_a_thread_that_serves_two_streams_ends_the_one_that_is_far_behind(server):
    count = 2 * SHARED_BYTES // PIECE_BYTES
    action = request("streamer", f"share(sender, {count}, {PIECE_BYTES})")
    with within(server, 3 * SHARED_BYTES), stub(server) as one, stub(server) as other:
        unread, read = (
            own.ModelStreamInfer(iter([action]), timeout=LIMIT_S) for own in (one, other)
        )
        assert [len(text_of(response)) for response in read] == [0] + [PIECE_BYTES] * count
        _, *pieces, last = unread
    assert SHARED_BYTES <= (len(pieces) + 1) * PIECE_BYTES <= SHARED_BYTES + WINDOW_BYTES
    assert "nothing of it was read for 1 s" in last.error_message


def test_requests_wait_while_an_instance_has_as_many_streams_as_its_limit(server):
    action, extra = request("streamer", "hold(sender)"), 50
    with within(server, 16 * MIB), Gate(server) as gate, stub(server) as own:
        first = own.ModelStreamInfer(iter([action] * MAX_STREAMS), timeout=LIMIT_S)
        assert [int(text_of(next(first))) for _ in range(MAX_STREAMS)][-1] == MAX_STREAMS
        second = own.ModelStreamInfer(iter([action] * extra), timeout=LIMIT_S)
        wait_until_queued(server, "streamer", extra)
        gate.open()
        assert list(first) == []
        assert len([text_of(response) for response in second]) == extra


@pytest.mark.parametrize("size_bytes", [1, 4 * MIB], ids=["requests", "bytes"])
def test_a_grpc_stream_is_read_up_to_its_limit_and_then_answered_in_full(server, size_bytes):
    message = gated("", size_bytes)
    room = min(MAX_REQUESTS, -(-MAX_HELD_BYTES // message.ByteSize()))
    series = 'nv_inference_pending_request_count{model="gated",version="1"}'
    memory_bytes = 2 * room * size_bytes + 16 * MIB
    with within(server, memory_bytes), Gate(server) as gate, stub(server) as own:
        call = own.ModelStreamInfer(iter([message] * (room + 20)), timeout=LIMIT_S)
        gate.wait_for_queue(room - 1)  # One is running.
        assert settled(lambda: server.metrics()[series]) == room - 1
        gate.open()
        assert [response.error_message for response in call] == [""] * (room + 20)


@pytest.mark.gigabytes
def test_a_grpc_stream_with_too_much_unwritten_is_ended(server):
    size_bytes = 16 * MIB
    count = DEFAULT_BYTES // size_bytes + 20
    actions = [
        request("evaluator", f"wait_while('paused') or zeros('zeros', {size_bytes})")
    ] * count
    (paused := server.folder / "paused").touch()
    memory_bytes = DEFAULT_BYTES + count * size_bytes  # It also maps what it has yet to copy.
    with within(server, memory_bytes), Gate(server), stub(server) as own:
        # The first is never answered, and the others' responses must wait for it.
        call = own.ModelStreamInfer(iter([gated("", 1), *actions]), timeout=LIMIT_S)
        wait_until_queued(server, "evaluator", count - 1)  # Responses would pause the reading.
        paused.unlink()
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "--max-buffered-bytes" in call.details()


@pytest.mark.gigabytes
def test_a_response_beyond_grpcs_limit_is_refused(server):
    action = request("evaluator", f"zeros('zeros', {MAX_RESPONSE_BYTES})")
    with within(server, 1.1 * MAX_RESPONSE_BYTES), stub(server) as own:
        call = own.ModelInfer.future(action, timeout=LIMIT_S)
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT, call.details()
    assert f"limit is {MAX_RESPONSE_BYTES}" in call.details()


def complete(server, count, **fields):
    prompt = f"in_background(flood, sender, {count}, {PIECE_BYTES})"
    return server.post("/v1/completions", {"model": "streamer", "prompt": prompt, **fields})


def test_a_whole_completion_may_be_as_long_as_its_limit(server):
    count = MAX_WHOLE_BYTES // PIECE_BYTES
    with within(server, 5 * MAX_WHOLE_BYTES):
        assert len(complete(server, count).json["choices"][0]["text"]) == MAX_WHOLE_BYTES
        refusals = [complete(server, more) for more in (count + 1, 10**9)]
    assert [refusal.status for refusal in refusals] == [400, 400]
    assert all("set 'stream' to true" in refusal.error["message"] for refusal in refusals)


@pytest.mark.parametrize("field", ["n", "best_of"])
def test_more_choices_than_the_limit_are_refused_before_the_model_is_considered(server, field):
    with within(server, 0):
        most, beyond = (complete(server, 1, **{field: count}) for count in (128, 129))
    assert (most.status, beyond.status) == (400, 400)
    assert "gives one plain text" in most.error["message"]
    assert "1 to 128" in beyond.error["message"]


def test_a_streamed_completion_may_be_longer_and_is_not_kept(server):
    count = 3 * MAX_WHOLE_BYTES // PIECE_BYTES
    with within(server, 4 * WINDOW_BYTES):
        body = complete(server, count, stream=True).body
    assert body.count(b"a" * PIECE_BYTES) == count
    assert body.endswith(b"data: [DONE]\n\n")
