"""Requests that tritonclient cannot make, sent through the generated gRPC stubs."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from tests.support.server import LIMIT_S
from tests.system.clients.servers import MODELS, differs


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.grpc_url) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def status_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.parametrize("service", ["", "inference.GRPCInferenceService", "other"])
def test_the_health_service_gives_readiness_whatever_is_named(channel, service):
    request = health_pb2.HealthCheckRequest(service=service)
    response = health_pb2_grpc.HealthStub(channel).Check(request, LIMIT_S)
    assert response.status == response.SERVING


def test_health_can_be_watched(channel):
    watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), LIMIT_S)
    assert status_of(lambda: next(watch)) == differs(shoal="OK", triton="UNIMPLEMENTED")
    watch.cancel()


def test_typed_contents_are_answered_raw(stub):
    contents = {"int_contents": [-128, 127]}
    tensor = {"name": "IN_INT8", "datatype": "INT8", "shape": [2], "contents": contents}
    response = stub.ModelInfer(pb.ModelInferRequest(model_name="identity", inputs=[tensor]))
    assert list(response.raw_output_contents) == [np.int8([-128, 127]).tobytes()]
    assert not response.outputs[0].HasField("contents")


def test_the_index_can_be_of_ready_models_only(stub):
    index = stub.RepositoryIndex(pb.RepositoryIndexRequest(ready=True))
    assert {(one.name, one.state) for one in index.models} == {(name, "READY") for name in MODELS}


def load(**parameters):
    return {"model_name": "matrix", "parameters": parameters}


CALLS = [
    *(
        (call, {"name": "add_sub", "version": version}, status)
        for call in ("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics")
        for version, status in [("01", "OK"), ("x", "INVALID_ARGUMENT"), ("-1", "INVALID_ARGUMENT")]
    ),
    ("ModelReady", {}, "OK"),
    ("ModelMetadata", {}, "NOT_FOUND"),
    ("ModelConfig", {}, "NOT_FOUND"),
    ("ModelStatistics", {"version": "1"}, "OK"),
    ("RepositoryIndex", {"repository_name": "models"}, "UNIMPLEMENTED"),
    ("RepositoryModelLoad", {"repository_name": "models"}, "UNIMPLEMENTED"),
    ("RepositoryModelUnload", {"repository_name": "models"}, "UNIMPLEMENTED"),
    ("RepositoryModelLoad", {}, differs(shoal="INVALID_ARGUMENT", triton="INTERNAL")),
    ("RepositoryModelLoad", load(other={"bool_param": True}), "INVALID_ARGUMENT"),
    ("RepositoryModelLoad", load(config={"bytes_param": b"{}"}), "INVALID_ARGUMENT"),
    ("RepositoryModelLoad", load(**{"file:1/a": {"string_param": "a"}}), "INVALID_ARGUMENT"),
    ("RepositoryModelUnload", load(unload_dependents={"int64_param": 1}), "INVALID_ARGUMENT"),
    ("RepositoryModelUnload", load(other={"bool_param": True}), "OK"),
    ("TraceSetting", {"settings": {"trace_rate": {"value": ["1", "2"]}}}, "INVALID_ARGUMENT"),
    ("TraceSetting", {"settings": {"other": {"value": ["1"]}}}, "OK"),
    ("LogSettings", {"settings": {"log_info": {"uint32_param": 1}}}, "INVALID_ARGUMENT"),
    ("LogSettings", {"settings": {"log_info": {}}}, "INVALID_ARGUMENT"),
    ("LogSettings", {"settings": {"log_verbose_level": {"bool_param": True}}}, "INVALID_ARGUMENT"),
    ("LogSettings", {"settings": {"log_file": {}}}, "UNIMPLEMENTED"),
    ("LogSettings", {"settings": {"other": {"bool_param": True}}}, "OK"),
]


@pytest.mark.parametrize(("call", "fields", "status"), CALLS)
def test_a_call_has_tritons_status(stub, call, fields, status):
    request = getattr(pb, f"{call}Request")(**fields)
    assert status_of(lambda: getattr(stub, call)(request, LIMIT_S)) == status
