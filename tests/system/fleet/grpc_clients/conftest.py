import pytest

from tests.support.server import Server
from tests.support.servers.grpc_models import write_models
from tests.system.fleet.grpc_clients.clients import INSTALLED, Grpcurl, Node


@pytest.fixture(scope="package", autouse=True)
def _installed():
    assert INSTALLED.is_dir(), f"{INSTALLED} is missing: `make test-grpc-clients` installs it"


@pytest.fixture
def grpcurl():
    return Grpcurl()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture(params=["grpcurl", "node"])
def client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """It serves the models of `grpc_models`, which leave their notes in its `folder`."""
    folder = tmp_path_factory.mktemp("server")
    flags = ["--grpc-header-forward-pattern=^x-"]
    flags += ["--grpc-restricted-protocol=model-config:key=sesame"]
    with Server(write_models(folder / "models"), *flags, grpc=True) as server:
        server.folder = folder
        yield server
        assert "Traceback" not in server.log
