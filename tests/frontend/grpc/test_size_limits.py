"""The limits on the size of a message, and on what a stream may hold."""

import json
import signal

import grpc
import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from shoal.frontend.grpc.framing import field_head
from shoal.frontend.grpc.stream import MAX_HELD_BYTES
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from tests.support.clients.grpc_calls import SERVICE, channel
from tests.support.server import LIMIT_S, Server, tensor
from tests.support.servers.frontend_models import Gate, serving
from tests.support.servers.grpc_models import gated, open_stream, write_counter, write_models

pytestmark = pytest.mark.slow

MIB = 1 << 20
BUDGET_BYTES, HTTP_BYTES = 8 * MIB, 4 * MIB
OK = "OK", ""
PLAIN, GZIP = grpc.Compression.NoCompression, grpc.Compression.Gzip
either_encoding = pytest.mark.parametrize("compression", [PLAIN, GZIP], ids=["plain", "gzip"])
_SEVEN = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", np.int32([7]))]) for _ in requests]
"""
_SEVEN_CONFIG = {
    "backend": "python",
    "input": [{"name": "x", "data_type": "TYPE_INT32", "dims": [1]}],
    "output": [{"name": "y", "data_type": "TYPE_INT32", "dims": [1]}],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Only its budget limits a message."""
    write_counter((folder := tmp_path_factory.mktemp("limits")) / "models", decoupled=False)
    flags = [f"--max-buffered-bytes={BUDGET_BYTES}", f"--http-max-input-size={HTTP_BYTES}"]
    flags += ["--grpc-max-input-size=0", "--allow-model-upload=true"]
    flags += ["--model-control-mode=explicit", "--load-model=*"]
    with serving(folder, ["gated"], *flags, grpc=True) as server:
        yield server


def padded(message, size_bytes):
    """Return a message of exactly this size, which an unknown field makes up."""
    data = message.SerializeToString()
    room_bytes = size_bytes - len(data) - len(field_head(15, size_bytes - len(data)))
    data += field_head(15, room_bytes) + bytes(room_bytes)
    assert len(data) == size_bytes
    return data


def call(server, method, data, compression=PLAIN):
    with channel(server.grpc_url) as own:
        responses = own.stream_stream(f"{SERVICE}/{method}")(
            iter([data]), timeout=LIMIT_S, compression=compression
        )
        try:
            assert len(list(responses)) == 1
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return OK


def assert_limit(server, method, message, limit_bytes, origin, compression):
    refusal = f"the message is larger than max: {limit_bytes} bytes ({origin})"
    for size_bytes in limit_bytes + 1, 20 * limit_bytes:
        found = call(server, method, padded(message, size_bytes), compression)
        assert found == ("RESOURCE_EXHAUSTED", refusal)
    assert call(server, method, padded(message, limit_bytes), compression) == OK


@either_encoding
@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_a_message_may_be_as_large_as_the_budget(server, method, compression):
    assert_limit(server, method, gated("1"), BUDGET_BYTES, "--max-buffered-bytes", compression)


@pytest.mark.parametrize(
    ("flag", "limit_bytes"), [("--grpc-max-input-size", 1000), ("--http-max-input-size", MIB)]
)
def test_a_flag_sets_a_lower_limit(tmp_path, flag, limit_bytes):
    with serving(tmp_path, ["gated"], f"{flag}={limit_bytes}", grpc=True) as server:
        for method in "ModelInfer", "ModelStreamInfer":
            for how in PLAIN, GZIP:
                assert_limit(server, method, gated("1"), limit_bytes, "--grpc-max-input-size", how)


@either_encoding
def test_a_management_call_has_a_small_limit(server, compression):
    message, origin = pb.ModelMetadataRequest(name="gated"), "the limit for this method"
    assert_limit(server, "ModelMetadata", message, MAX_INLINE_TEXT_BYTES, origin, compression)


@either_encoding
def test_a_load_has_the_limit_that_it_has_over_http(server, compression):
    message, origin = pb.RepositoryModelLoadRequest(model_name="gated"), "--http-max-input-size"
    assert_limit(server, "RepositoryModelLoad", message, HTTP_BYTES, origin, compression)
    server.wait_for_log(rf"load model.*larger than max: {HTTP_BYTES}")


def test_a_large_load_brings_its_files_and_does_not_stay_charged(server):
    files = {"file:1/model.py": b"#" * 3 * MIB + _SEVEN.encode()}
    with InferenceServerClient(server.grpc_url) as client:
        client.load_model("seven", config=json.dumps(_SEVEN_CONFIG), files=files)
    assert server.infer("seven", tensor("x", "INT32", [1], [1])).outputs == {"y": [7]}
    assert call(server, "ModelInfer", padded(gated("1"), BUDGET_BYTES)) == OK


def test_too_great_a_backlog_ends_a_stream_cancels_its_requests_and_is_refunded(server):
    given = {"name": "sizes", "datatype": "INT32", "shape": [1]}
    given["contents"] = {"int_contents": [BUDGET_BYTES // 8]}  # The response is half the budget.
    large = pb.ModelInferRequest(model_name="counter", inputs=[given])
    with channel(server.grpc_url) as own, Gate(server) as gate:
        stub = GRPCInferenceServiceStub(own)
        with open_stream(stub) as (send, stream):
            send(gated("running"))
            send(gated("queued"))
            gate.wait_for_queue(1)
            for _ in range(4):  # Their responses must wait for those of the first two.
                send(large)
            with pytest.raises(grpc.RpcError, match="--max-buffered-bytes"):
                next(stream)
            assert stream.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        gate.wait_for_queue(0)
    assert call(server, "ModelInfer", padded(gated("last"), BUDGET_BYTES)) == OK
    assert gate.calls == ["running", "last"]


@either_encoding
def test_a_stream_pauses_at_its_limit_and_a_stop_answers_what_was_read(tmp_path, compression):
    room = 4
    with (
        Server(
            write_models(tmp_path / "models"), f"--shm-budget={1024 * MIB}", grpc=True
        ) as server,
        channel(server.grpc_url) as own,
    ):
        server.folder, stub = tmp_path, GRPCInferenceServiceStub(own)
        with (
            Gate(server) as gate,
            open_stream(stub) as (_, idle),
            open_stream(stub, compression=compression) as (send, stream),
        ):
            for number in range(room):
                send(gated(str(number), MAX_HELD_BYTES // room))
            send(gated("unread"))
            gate.wait_for_queue(room - 1)
            for _ in range(20):  # Time enough to read more.
                stub.ServerLive(pb.ServerLiveRequest())
            server.process.send_signal(signal.SIGTERM)
            assert idle.code() == grpc.StatusCode.UNAVAILABLE  # So the other has been told too.
            gate.open()
            assert [next(stream).infer_response.id for _ in range(room)] == list("0123")
            with pytest.raises(grpc.RpcError, match="the frontend is stopping"):
                next(stream)
            assert stream.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(LIMIT_S) == 0
        assert gate.calls == list("0123")
