"""Reflection's answers, and the schemas that Shoal describes itself."""

import asyncio

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc_health.v1 import health_pb2

from shoal.frontend.grpc.reflection import ReflectionHandlers
from shoal.frontend.grpc.schemas import SERVICES, HealthCheckResponse

BY_NAME = {service.full_name: service for service in SERVICES}
SERVICE_FILES = ["grpc_service.proto", "model_config.proto"]


@pytest.fixture(scope="module", params=["v1", "v1alpha"])
def ask(request):
    """Answer a request of one version, given as its fields or as bytes."""
    (method,) = BY_NAME[f"grpc.reflection.{request.param}.ServerReflection"].methods
    handlers, request_class = ReflectionHandlers(), GetMessageClass(method.input_type)

    def ask(data=None, **fields):
        question = request_class(**fields) if data is None else request_class.FromString(data)
        response = asyncio.run(handlers.ServerReflectionInfo(question))
        assert response.DESCRIPTOR is method.output_type
        assert (response.original_request, response.valid_host) == (question, question.host)
        return response

    return ask


def files_in(response):
    serialized = response.file_descriptor_response.file_descriptor_proto
    return [FileDescriptorProto.FromString(one) for one in serialized]


def test_every_listed_service_can_be_rebuilt_from_one_answer(ask):
    listed = ask(list_services="", host="here").list_services_response.service
    assert [one.name for one in listed] == [
        "inference.GRPCInferenceService",
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
    ]
    for one in listed:
        pool = DescriptorPool()
        for file in reversed(files_in(ask(file_containing_symbol=one.name))):
            pool.Add(file)
        rebuilt = pool.FindServiceByName(one.name)
        assert list(rebuilt.methods_by_name) == list(BY_NAME[one.name].methods_by_name)


@pytest.mark.parametrize(
    ("symbol", "files"),
    [
        ("inference.GRPCInferenceService.ModelInfer", SERVICE_FILES),
        ("inference.ModelInferRequest", SERVICE_FILES),
        ("inference.ModelInferRequest.InferInputTensor", SERVICE_FILES),
        ("inference.ModelInferRequest.InferInputTensor.shape", SERVICE_FILES),
        ("inference.InferParameter.parameter_choice", SERVICE_FILES),
        ("inference.DataType", ["model_config.proto"]),
        ("inference.TYPE_FP32", ["model_config.proto"]),
        ("inference.ModelInstanceGroup.SecondaryDevice.SecondaryDeviceKind", SERVICE_FILES[1:]),
        ("grpc.health.v1.HealthCheckResponse.ServingStatus", ["grpc/health/v1/health.proto"]),
    ],
)
def test_a_symbol_or_a_name_gives_the_file_and_then_its_imports(ask, symbol, files):
    found = files_in(ask(file_containing_symbol=symbol))
    assert [file.name for file in found] == files
    assert files_in(ask(file_by_filename=files[0])) == found


@pytest.mark.parametrize(
    "fields",
    [
        {"file_by_filename": ""},
        {"file_by_filename": "google/protobuf/descriptor.proto"},  # Loaded, but not offered.
        {"file_containing_symbol": "google.protobuf.FileDescriptorProto"},
        {"file_containing_symbol": "inference"},
        {"file_containing_symbol": "grpc.health.v1.Health.List"},
        {"file_containing_symbol": "x" * 100_000},
        {"file_containing_extension": {"containing_type": "inference.ModelConfig"}},
        {"all_extension_numbers_of_type": "inference.Absent"},
        {"all_extension_numbers_of_type": "inference.DataType"},
    ],
)
def test_what_is_not_offered_is_not_found(ask, fields):
    error = ask(**fields).error_response
    assert error.error_code == StatusCode.NOT_FOUND.value[0]
    assert error.error_message.startswith("there is no ")
    assert len(error.error_message) < 300


def test_a_message_has_no_extensions(ask):
    name = "inference.ModelInferRequest.InferInputTensor"
    answer = ask(all_extension_numbers_of_type=name).all_extension_numbers_response
    assert (answer.base_type_name, answer.extension_number) == (name, [])
    for service in SERVICES:  # The answer above rests on this.
        files = files_in(ask(file_containing_symbol=service.full_name))
        assert {file.syntax for file in files} == {"proto3"}


def test_a_request_that_asks_nothing_is_invalid(ask):
    assert ask(host="here").error_response.error_code == StatusCode.INVALID_ARGUMENT.value[0]


def field(number, content):
    """Encode a short string or message."""
    return bytes([number << 3 | 2, len(content)]) + content


@pytest.mark.parametrize(
    ("question", "answer_number", "held"),
    [
        (field(3, b"grpc/health/v1/health.proto"), 4, field(2, b"grpc.health.v1")),
        (field(4, b"grpc.health.v1.Health"), 4, field(2, b"grpc.health.v1")),
        (
            field(5, field(1, b"a") + b"\x10\x09"),
            7,
            b"\x08\x05" + field(2, b"there is no extension 9 of 'a'"),
        ),
        (field(6, b"inference.ModelConfig"), 5, field(1, b"inference.ModelConfig")),
        (field(7, b""), 6, field(1, field(1, b"grpc.health.v1.Health"))),
    ],
)
def test_the_fields_have_the_protocols_numbers(ask, question, answer_number, held):
    question = field(1, b"here") + question
    start = field(1, b"here") + field(2, question) + bytes([answer_number << 3 | 2])
    response = ask(question).SerializeToString()
    assert response.startswith(start)
    assert held in response[len(start) :]


def test_the_health_schema_agrees_with_grpcios():
    ours = FileDescriptorProto.FromString(HealthCheckResponse.DESCRIPTOR.file.serialized_pb)
    theirs = FileDescriptorProto.FromString(health_pb2.DESCRIPTOR.serialized_pb)
    assert (ours.package, ours.service[0].name) == (theirs.package, theirs.service[0].name)
    assert list(ours.message_type) == theirs.message_type[:2]
    served = [one for one in theirs.service[0].method if one.name in ("Check", "Watch")]
    assert list(ours.service[0].method) == served
