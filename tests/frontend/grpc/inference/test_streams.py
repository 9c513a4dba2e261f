"""`ModelStreamInfer`, through a raw stub."""

import grpc
import pytest
from grpc import StatusCode
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from shoal.frontend.grpc.stream import MAX_REQUESTS
from tests.support.clients.otlp import new_trace
from tests.support.server import LIMIT_S, wait_for
from tests.support.servers.frontend_models import Gate
from tests.support.servers.grpc_models import action_request, gated, open_stream, summary, word

EMPTY_FINAL = {"triton_enable_empty_final_response": True}
STRICT = [("triton_grpc_error", "true")]


def run(stub, *requests, **options):
    return list(map(summary, stub.ModelStreamInfer(iter(requests), timeout=LIMIT_S, **options)))


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("a b", {}, [("a", False), ("b", False)]),
        ("a b", EMPTY_FINAL, [("a", False), ("b", False), (None, True)]),
        ("a b.", {}, [("a", False), ("b.", True)]),
        ("a b.", EMPTY_FINAL, [("a", False), ("b.", True)]),
        ("", {}, []),
        ("", EMPTY_FINAL, [(None, True)]),
        ("a fail b", {}, [("a", False), ("error", False), ("b", False)]),
    ],
)
def test_a_decoupled_models_responses_say_which_is_final(stub, text, values, expected):
    assert run(stub, action_request("talker", text, "1", **values)) == [
        ("1", *one) for one in expected
    ]


def test_a_stream_without_requests_ends_without_an_error(stub):
    assert run(stub) == []


def test_responses_keep_their_requests_order_unless_decoupled(server, stub):
    with Gate(server) as gate, open_stream(stub) as (send, call):
        send(gated("slow"))
        send(action_request("clerk", "fail", "failed"))
        send(action_request("nobody", "", "unknown"))
        send(action_request("talker", "", "refused", priority=-1))
        send(action_request("talker", "a.", "free"))
        send(None)
        early = [summary(next(call)), summary(next(call))]
        assert early == [("refused", "error", None), ("free", "a.", True)]
        gate.open()
        late = [("slow", None, True), ("failed", "error", True), ("unknown", "error", None)]
        assert list(map(summary, call)) == late


@pytest.mark.parametrize(("model", "text"), [("clerk", "fail"), ("talker", "fail b")])
def test_the_error_header_ends_the_stream_and_its_other_requests(server, stub, model, text):
    with open_stream(stub, metadata=STRICT) as (send, call):
        send(action_request("talker", "a linger", model))
        assert summary(next(call)) == (model, "a", False)
        send(action_request(model, text))
        with pytest.raises(grpc.RpcError, match="kaboom"):
            next(call)
        assert call.code() == StatusCode.ALREADY_EXISTS
        wait_for((server.folder / f"{model}.cancelled").exists)


def test_a_request_that_is_refused_does_not_end_even_a_strict_stream(stub):
    requests = [
        action_request("nobody", "", "1"),
        action_request("clerk", "", "2", priority=-1),
        gated("3"),
    ]
    expected = [("1", "error", None), ("2", "error", None), ("3", None, True)]
    assert run(stub, *requests, metadata=STRICT) == expected


def test_a_malformed_message_ends_the_stream_after_earlier_requests_are_answered(channel):
    method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    call = method(iter([gated("good").SerializeToString(), b"\xff"]), timeout=LIMIT_S)
    assert b"good" in next(call)
    with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
        next(call)


@pytest.mark.parametrize("closed", [False, True])
def test_cancelling_a_stream_reaches_running_and_queued_requests(server, stub, closed):
    name = f"stream{closed}"
    with Gate(server) as gate, open_stream(stub) as (send, call):
        for request in (gated("first"), gated("queued"), action_request("talker", "linger", name)):
            send(request)
        if closed:
            send(None)
        wait_for(lambda: gate.calls and (server.folder / f"{name}.began").exists())
        call.cancel()
        wait_for((server.folder / f"{name}.cancelled").exists)
        gate.wait_for_queue(0)
    stub.ModelInfer(gated("last"))
    assert gate.calls == ["first", "last"]


def test_a_stream_reads_only_so_many_requests_ahead(server, stub):
    names = [str(number) for number in range(MAX_REQUESTS + 20)]
    with Gate(server) as gate:
        call = stub.ModelStreamInfer(map(gated, names), timeout=LIMIT_S)
        gate.wait_for_queue(MAX_REQUESTS - 1)
        stub.ModelInfer(action_request("clerk", ""))  # Time enough to read more.
        gate.wait_for_queue(MAX_REQUESTS - 1)
    assert [message.infer_response.id for message in call] == names


def test_a_decoupled_model_waits_for_a_slow_reader(server, stub):
    flooded = server.folder / "flooded"
    options = [("grpc.http2.bdp_probe", 0)]  # Or the client's own buffer may grow to hold it all.
    with grpc.insecure_channel(server.grpc_url, options) as channel:
        slow = GRPCInferenceServiceStub(channel)
        call = slow.ModelStreamInfer(iter([action_request("talker", "flood")]), timeout=LIMIT_S)
        wait_for(lambda: flooded.exists() and len(flooded.read_text()) >= 4)
        for _ in range(100):  # Others are served meanwhile, and a flood would have time to go on.
            stub.ModelInfer(action_request("clerk", ""))
        assert len(flooded.read_text()) < 20
        assert [int(word(message.infer_response)) for message in call] == list(range(400))


def test_each_request_of_a_stream_is_traced(stub, receiver):
    trace, headers = new_trace()
    run(
        stub,
        action_request("talker", "a b"),
        action_request("clerk", ""),
        metadata=list(headers.items()),
    )
    assert wait_for(lambda: [root.trace for root in receiver.roots()].count(trace) == 2)
