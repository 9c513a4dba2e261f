import grpc
import pytest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.support.clients.otlp import Receiver
from tests.support.server import Server
from tests.support.servers.grpc_models import write_models


@pytest.fixture(scope="package")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="package")
def server(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("server")
    flags = ["--allow-client-shm=true", "--grpc-header-forward-pattern=^(x-|triton).*"]
    flags += receiver.flags("rate=0")
    with Server(write_models(folder / "models"), *flags, grpc=True) as server:
        server.folder = folder
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def channel(server):
    with grpc.insecure_channel(server.grpc_url) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return GRPCInferenceServiceStub(channel)
