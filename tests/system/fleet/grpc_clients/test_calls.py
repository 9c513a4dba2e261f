"""Every kind of call, from each of the two clients."""

import json
import random
import struct
from uuid import uuid4

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from tritonclient.grpc import service_pb2 as pb

from tests.support.server import LIMIT_S, Server, in_thread, wait_for
from tests.support.servers.action_models import EXPLICIT
from tests.support.servers.grpc_models import (
    action_request,
    echo,
    summary,
    tensor,
    word,
    write_models,
)
from tests.system.fleet.grpc_clients.clients import HEALTH, Result
from tests.system.fleet.grpc_clients.relay import counting_relay

pytestmark = pytest.mark.fleet

LARGE_BYTES = 6 << 20  # Past gRPC's usual limit of 4 MiB, and many flow-control windows.
# A call and a model that will wait for a cancellation.
LINGERING = [("ModelInfer", "clerk"), ("ModelStreamInfer", "talker")]


def wait_for_note(server, name):
    wait_for((server.folder / name).exists, f"the model to note {name}")


def test_a_health_check(server, client):
    result = client.call(server.grpc_url, f"{HEALTH}/Check", HealthCheckRequest())
    assert result.response.status == HealthCheckResponse.SERVING


def test_a_health_watch_follows_a_drain(server, client):
    with client.start(server.grpc_url, f"{HEALTH}/Watch") as watch:
        watch.send(HealthCheckRequest())
        watch.stop_sending()
        assert watch.receive().status == HealthCheckResponse.SERVING
        try:
            assert server.command("drain").returncode == 0
            assert watch.receive().status == HealthCheckResponse.NOT_SERVING
        finally:
            assert server.command("undrain").returncode == 0
        assert watch.receive().status == HealthCheckResponse.SERVING


def test_the_metadata_of_the_server_and_of_a_model(server, client):
    about = client.call(server.grpc_url, "ServerMetadata", pb.ServerMetadataRequest()).response
    over_http = server.get("/v2").json
    assert (about.name, about.extensions) == (over_http["name"], over_http["extensions"])
    request = pb.ModelMetadataRequest(name="gated")
    model = client.call(server.grpc_url, "ModelMetadata", request).response
    assert (model.name, model.versions) == ("gated", ["1"])
    assert [(one.name, one.datatype, one.shape) for one in model.inputs] == [("x", "UINT8", [-1])]


def test_typed_contents(server, client):
    request = echo(
        tensor("FP32", 2, contents={"fp32_contents": [1.5, -2]}),
        tensor("INT64", 2, contents={"int64_contents": [-1, 2**62 + 1]}),
        tensor("BYTES", 2, contents={"bytes_contents": [b"", b"\xff\0"]}),
        id="typed",
    )
    response = client.call(server.grpc_url, "ModelInfer", request).response
    assert (response.id, response.model_name, response.model_version) == ("typed", "echo", "1")
    assert response.raw_output_contents == [
        struct.pack("<2f", 1.5, -2),
        struct.pack("<2q", -1, 2**62 + 1),
        struct.pack("<2I", 0, 2) + b"\xff\0",
    ]


@pytest.mark.parametrize("size_bytes", [3, LARGE_BYTES])
def test_raw_contents(server, client, size_bytes):
    raw = [random.Random(0).randbytes(size_bytes), struct.pack("<e", 0.5)]
    request = echo(tensor("UINT8", size_bytes), tensor("FP16", 1), raw=raw)
    response = client.call(server.grpc_url, "ModelInfer", request).response
    shapes = [(one.name, one.shape) for one in response.outputs]
    assert shapes == [("out_UINT8", [size_bytes]), ("out_FP16", [1])]
    assert response.raw_output_contents == raw


def test_parameters_and_forwarded_metadata_reach_the_model(server, client):
    request = action_request("clerk", "", count=-3, name="é")
    metadata = {"x-tenant": "a b", "other": "dropped"}
    said = word(client.call(server.grpc_url, "ModelInfer", request, metadata=metadata).response)
    assert json.loads(said[said.index("{") :]) == {"count": -3, "name": "é", "x-tenant": "a b"}


def test_a_stream_answers_in_the_order_of_its_requests(server, client):
    sizes = [LARGE_BYTES, 1, 70_000, 2]
    raw = [random.Random(size).randbytes(size) for size in sizes]
    requests = []
    for data in raw:
        requests.append(echo(tensor("UINT8", len(data)), raw=[data], id=f"echo {len(data)}"))
        requests.append(action_request("clerk", "", f"clerk {len(data)}"))
    with client.start(server.grpc_url, "ModelStreamInfer") as call:
        sending = in_thread(call.send, *requests)  # Or unread responses could block the client.
        responses = [call.receive().infer_response for _ in requests]
        sending.result()
        assert call.finish() == Result([], "OK", "")
    assert [one.id for one in responses] == [one.id for one in requests]
    assert [one.raw_output_contents[0] for one in responses[::2]] == raw


def test_a_stream_carries_decoupled_responses_and_outlives_an_error(server, client):
    with client.start(server.grpc_url, "ModelStreamInfer") as call:
        call.send(action_request("talker", "one two three.", "a"))
        assert [summary(call.receive()) for _ in range(3)] == [
            ("a", "one", False),
            ("a", "two", False),
            ("a", "three.", True),
        ]
        call.send(action_request("clerk", "fail", "b"))
        assert "kaboom" in call.receive().error_message
        call.send(action_request("talker", "four", "c", triton_enable_empty_final_response=True))
        result = call.finish()
    assert list(map(summary, result.responses)) == [("c", "four", False), ("c", None, True)]
    assert result.status == "OK"


def test_an_error_can_end_a_stream_with_its_status(server, client):
    requests = action_request("clerk", "", "a"), action_request("clerk", "fail", "b")
    with client.start(server.grpc_url, "ModelStreamInfer", {"triton_grpc_error": "true"}) as call:
        call.send(requests[0])
        assert call.receive().infer_response.id == "a"
        call.send(requests[1])
        result = call.finish()
    assert (result.responses, result.status) == ([], "ALREADY_EXISTS")
    assert "kaboom" in result.details


def test_an_error_keeps_its_status_and_a_message_that_is_not_ascii(server, client):
    name = "modèle 100%25 + 模型 🐟"
    result = client.call(server.grpc_url, "ModelInfer", action_request(name, ""))
    assert (result.responses, result.status) == ([], "NOT_FOUND")
    assert name in result.details


@pytest.mark.parametrize(("method", "model"), LINGERING)
def test_a_deadline_cancels_the_request(server, client, method, model):
    name = uuid4().hex
    with client.start(server.grpc_url, method, timeout_s=2) as call:
        call.send(action_request(model, "linger", name))
        assert call.finish().status == "DEADLINE_EXCEEDED"
        wait_for_note(server, f"{name}.cancelled")


@pytest.mark.parametrize(("method", "model"), LINGERING)
def test_a_client_that_gives_up_cancels_the_request(server, client, method, model):
    """Node resets the stream and stays connected. grpcurl exits."""
    name = uuid4().hex
    with client.start(server.grpc_url, method, timeout_s=10 * LIMIT_S) as call:
        call.send(action_request(model, "linger", name))
        call.stop_sending()
        wait_for_note(server, f"{name}.began")
        assert not (server.folder / f"{name}.cancelled").exists()
        call.cancel()
        wait_for_note(server, f"{name}.cancelled")


def test_compressed_responses(tmp_path, grpcurl, node):
    flags = EXPLICIT, "--load-model=echo", "--grpc-infer-response-compression-level=high"
    raw = [b"shoal" * 400_000]
    request = echo(tensor("UINT8", len(raw[0])), raw=raw)
    with Server(write_models(tmp_path / "models"), *flags, grpc=True) as server:
        for client in grpcurl, node:
            with counting_relay(server.grpc_port) as traffic:
                response = client.call(traffic.address, "ModelInfer", request).response
            assert response.raw_output_contents == raw
            assert traffic.response_bytes < len(raw[0]) // 10
