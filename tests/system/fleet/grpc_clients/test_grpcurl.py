"""What grpcurl learns from the reflection service."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import model_config_pb2, service_pb2

from tests.system.fleet.grpc_clients.clients import HEALTH, INFERENCE

pytestmark = pytest.mark.fleet


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_lists_the_services_and_can_describe_each(server, grpcurl):
    services = output(grpcurl.run(server.grpc_url, "list")).split()
    assert {INFERENCE, HEALTH} <= set(services)
    described = output(grpcurl.run(server.grpc_url, "describe"))
    assert [name for name in services if f"{name} is a service" not in described] == []


def test_it_lists_the_methods(server, grpcurl):
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    listed = output(grpcurl.run(server.grpc_url, "list", INFERENCE)).split()
    assert listed == sorted(method.full_name for method in methods)


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        (f"{INFERENCE}.ModelStreamInfer", "stream .inference.ModelInferRequest"),
        (f"{HEALTH}.Watch", "stream .grpc.health.v1.HealthCheckResponse"),
        ("inference.ModelInferRequest", "repeated bytes raw_input_contents = 7;"),
        ("inference.ModelInferRequest.InferInputTensor", "repeated int64 shape = 3;"),
        ("inference.DataType", "TYPE_FP32 = 11;"),
    ],
)
def test_it_describes_a_symbol(server, grpcurl, symbol, expected):
    assert expected in output(grpcurl.run(server.grpc_url, "describe", symbol))


def test_an_unknown_symbol_is_not_found(server, grpcurl):
    done = grpcurl.run(server.grpc_url, "describe", "inference.Nothing")
    assert done.returncode == 1
    assert "Symbol not found: inference.Nothing" in done.stderr


def test_it_can_save_the_schema_with_its_imports(server, grpcurl, tmp_path):
    saved = tmp_path / "schema"
    output(grpcurl.run(server.grpc_url, "describe", INFERENCE, flags=[f"-protoset-out={saved}"]))
    files = FileDescriptorSet.FromString(saved.read_bytes()).file
    assert {file.name: [one.name for one in file.message_type] for file in files} == {
        schema.DESCRIPTOR.name: list(schema.DESCRIPTOR.message_types_by_name)
        for schema in (model_config_pb2, service_pb2)
    }
