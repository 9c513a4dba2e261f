"""TLS, mutual TLS and restricted calls, from each of the two clients."""

import random
from contextlib import contextmanager

import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.support.clients.certificates import Certificates
from tests.support.server import Server
from tests.support.servers.action_models import EXPLICIT
from tests.support.servers.grpc_models import echo, tensor, write_models

pytestmark = pytest.mark.fleet

RAW = [random.Random(0).randbytes(1 << 20)]  # Many TLS records.
REQUEST = echo(tensor("UINT8", len(RAW[0])), raw=RAW)


@contextmanager
def tls_server(folder, flag):
    files = Certificates(folder)
    flags = [EXPLICIT, "--load-model=echo", flag, f"--grpc-root-cert={files.root}"]
    flags += [f"--grpc-server-cert={files.cert}", f"--grpc-server-key={files.key}"]
    with Server(write_models(folder / "models"), *flags, grpc=True) as server:
        yield server.grpc_url, files
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    with tls_server(tmp_path_factory.mktemp("tls"), "--grpc-use-ssl=true") as served:
        yield served


@pytest.fixture(scope="module")
def mutual_tls(tmp_path_factory):
    with tls_server(tmp_path_factory.mktemp("tls"), "--grpc-use-ssl-mutual=true") as served:
        yield served


def is_turned_away(client, address, **options):
    result = client.call(address, "ServerLive", pb.ServerLiveRequest(), timeout_s=2, **options)
    return (result.responses, result.status) == ([], "UNAVAILABLE")


def test_tls(tls, client):
    address, files = tls
    assert is_turned_away(client, address)
    result = client.call(address, "ModelInfer", REQUEST, root=files.root)
    assert result.response.raw_output_contents == RAW


def test_mutual_tls(mutual_tls, client, tmp_path):
    address, files = mutual_tls
    stranger = Certificates(tmp_path).client
    assert is_turned_away(client, address, root=files.root)
    assert is_turned_away(client, address, root=files.root, identity=stranger)
    result = client.call(address, "ModelInfer", REQUEST, root=files.root, identity=files.client)
    assert result.response.raw_output_contents == RAW


def test_a_restricted_call_needs_its_secret(server, client):
    def ask(metadata):
        request = pb.ModelConfigRequest(name="talker")
        return client.call(server.grpc_url, "ModelConfig", request, metadata=metadata)

    for metadata in {}, {"triton-grpc-protocol-key": "wrong"}:
        refused = ask(metadata)
        assert (refused.responses, refused.status) == ([], "UNAVAILABLE")
        assert "restricted" in refused.details
    config = ask({"triton-grpc-protocol-key": "sesame"}).response.config
    assert (config.name, config.model_transaction_policy.decoupled) == ("talker", True)
