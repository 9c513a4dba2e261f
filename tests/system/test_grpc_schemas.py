"""A running server describes its schemas to clients, and has them without grpcio."""

from pathlib import Path

import psutil
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from shoal.frontend.grpc.schemas import SERVICES
from tests.support.clients.grpc_calls import ask, channel
from tests.support.server import LIMIT_S
from tests.support.servers.action_models import deploy


def call(client, method, *requests):
    """Call the method that this descriptor describes, and return all its responses."""
    stream = client.stream_stream(
        f"/{method.containing_service.full_name}/{method.name}",
        lambda fields: GetMessageClass(method.input_type)(**fields).SerializeToString(),
        GetMessageClass(method.output_type).FromString,
    )
    return list(stream(iter(requests), timeout=LIMIT_S))


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_a_client_can_call_a_method_that_it_learned_by_reflection(server, version):
    (reflect,) = next(one.methods for one in SERVICES if f"reflection.{version}." in one.full_name)
    name = "inference.GRPCInferenceService"
    with channel(server.grpc_url) as client:
        listed, missing, found = call(
            client,
            reflect,
            {"list_services": ""},
            {"file_containing_symbol": "no.Such"},
            {"file_containing_symbol": name},
        )
        assert name in [one.name for one in listed.list_services_response.service]
        assert missing.error_response.error_code == StatusCode.NOT_FOUND.value[0]
        pool = DescriptorPool()
        for file in reversed(found.file_descriptor_response.file_descriptor_proto):
            pool.Add(FileDescriptorProto.FromString(file))
        (response,) = call(client, pool.FindMethodByName(f"{name}.ServerLive"), {})
        assert response.live


def maps(process):
    return Path(f"/proc/{process.pid}/maps").read_text()


def test_no_process_maps_grpcio_and_the_scheduler_has_no_numpy(server):
    deploy(server, "m")
    with channel(server.grpc_url) as client:
        assert ask(client, "m").model == "m"
    assert "cygrpc" in maps(psutil.Process())  # This is how it would show.
    scheduler = psutil.Process(server.pid)
    processes = [scheduler, *server.descendants()]
    assert {*server.frontends(), *server.workers()} < set(processes)
    assert [one.cmdline() for one in processes if "cygrpc" in maps(one)] == []
    assert "_multiarray_umath" in maps(server.workers()[0])
    assert "_multiarray_umath" not in maps(scheduler)
