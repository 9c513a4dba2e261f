"""What stands in front of every call: TLS, restrictions, limits and the access log."""

import re
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as pb

from shoal.config.server.restrictions import ApiGroup
from shoal.errors import Code, ShoalError
from shoal.frontend.grpc.server import GROUPS
from shoal.frontend.grpc.statuses import status_of
from tests.support.clients.certificates import Certificates
from tests.support.clients.grpc_calls import SERVICE, action_request, ask, channel, infer, outcome
from tests.support.server import LIMIT_S, Server
from tests.support.servers.action_models import Repository

PATHS = [
    f"/{service.full_name}/{method.name}"
    for schema in (pb, health_pb2)
    for service in schema.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
# By a word of the call's name, as Triton's documentation has them.
WORDS = {
    "SharedMemory": "shared-memory",
    "Repository": "model-repository",
    "Live|Ready|Health": "health",
    "Metadata": "metadata",
    "Config": "model-config",
    "Statistics": "statistics",
    "Trace": "trace",
    "LogSettings": "logging",
    "Infer$": "inference",
}


def key(group):
    return f"triton-grpc-protocol-{group}-key", f"hunter2 {group}"


INFERENCE = [key("inference")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    files = Certificates(folder)
    for pem in (files.cert, files.key):
        pem.write_bytes(b"\xef\xbb\xbf" + pem.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "secret").write_bytes(b"\xef\xbb\xbfhunter2 inference\r\n")
    sources = {group: f"={key(group)[1]}" for group in ApiGroup} | {
        "inference": f"@{folder}/secret"
    }
    flags = [
        *(f"--grpc-restricted-protocol={name}:{name}-KEY{how}" for name, how in sources.items()),
        "--grpc-use-ssl-mutual=true",
        f"--grpc-server-cert={files.cert}",
        f"--grpc-server-key={files.key}",
        f"--grpc-root-cert={files.root}",
        "--grpc-header-forward-pattern=.*",
        "--http-max-input-size=6MiB",
        "--http-read-timeout-secs=1",
        "--access-log=true",
    ]
    code = """
execute = TritonPythonModel.execute
def spy(self, requests):
    self.identity["parameters"] = json.loads(requests[0].parameters())
    return execute(self, requests)
TritonPythonModel.execute = spy
"""
    with Server(Repository(folder).add("m", code=code), *flags, grpc=True) as server:
        server.files = files
        yield server


@pytest.fixture(scope="module")
def client(server):
    pem = server.files.client.read_bytes()
    credentials = grpc.ssl_channel_credentials(server.files.root.read_bytes(), pem, pem)
    with channel(server.grpc_url, credentials) as client:
        yield client


@pytest.mark.parametrize("path", PATHS)
def test_each_call_needs_the_secret_of_its_own_group(client, path):
    (group,) = (group for word, group in WORDS.items() if re.search(word, path))
    assert GROUPS[path.rpartition("/")[2]] == group
    name, secret = key(group)
    refusal = "UNAVAILABLE", f"This protocol is restricted, expecting header '{name}'"
    others = [key(other) for other in ApiGroup if other != group]
    wrong = [], others, [(name, secret + "x")], [(name, "guess"), (name, secret)]
    if not path.endswith("/List"):  # Which, as in Triton, does not exist.
        assert {outcome(client, path, metadata=one) for one in wrong} == {refusal}
    assert "This protocol is restricted" not in outcome(client, path, metadata=[key(group)])[1]


def test_only_a_client_with_a_certificate_gets_in(server, client, tmp_path):
    assert ask(client, "m", "echo in", metadata=INFERENCE).result == "in"
    root, stranger = server.files.root.read_bytes(), Certificates(tmp_path).client.read_bytes()
    for pems in (None, [root], [root, stranger, stranger]):
        with channel(server.grpc_url, pems and grpc.ssl_channel_credentials(*pems)) as other:
            assert outcome(other, "ServerLive", metadata=[key("health")])[0] == "UNAVAILABLE"
    assert not re.search("(?i)handshake|absl", server.log)


def test_metadata_reaches_the_model_but_no_secret_does(server, client):
    metadata = [("x-tenant", "a"), *map(key, ApiGroup)]
    parameters = ask(client, "m", metadata=metadata).parameters
    assert parameters["x-tenant"] == "a"
    assert "hunter2" not in str(parameters) + server.log


def test_a_message_may_be_as_large_as_an_http_body(client):
    fits, over = (action_request("m", "index " + " " * (size << 20) + "0") for size in (5, 6))
    assert outcome(client, "ModelInfer", fits, INFERENCE)[0] == "OK"
    for compression in (None, grpc.Compression.Gzip):
        with pytest.raises(grpc.RpcError) as caught:
            infer(client, over, metadata=INFERENCE, compression=compression)
        assert caught.value.code().name == "RESOURCE_EXHAUSTED"


def test_a_request_that_is_malformed_or_never_comes_is_an_error(client):
    malformed = outcome(client, "ModelReady", b"\xff", [key("health")])
    assert malformed == ("INTERNAL", "the request is not a valid ModelReadyRequest")
    over = threading.Event()
    call = client.stream_unary(f"{SERVICE}/ModelInfer")
    with pytest.raises(grpc.RpcError, match="ended without a request"):
        call(iter([]), timeout=LIMIT_S, metadata=INFERENCE)
    with pytest.raises(grpc.RpcError, match="--http-read-timeout-secs"):
        call(iter(over.wait, True), timeout=LIMIT_S, metadata=INFERENCE)
    over.set()


def test_the_access_log_has_each_call(server, client):
    data = action_request("m", id="r1")
    infer(client, data, metadata=INFERENCE)
    server.wait_for_log(
        rf"model=m request_id=r1 client=127.0.0.1 method=gRPC path={SERVICE}/ModelInfer "
        rf"grpc_status=OK request_bytes={len(data)} response_bytes=[1-9]\d+ duration_ms="
    )
    request = pb.ModelMetadataRequest(name="absent", version="3").SerializeToString()
    assert outcome(client, "ModelMetadata", request, [key("metadata")])[0] == "NOT_FOUND"
    server.wait_for_log(r"model=absent version=3 .*ModelMetadata grpc_status=NOT_FOUND")
    outcome(client, "ModelStreamInfer", action_request("m", id="r2"), INFERENCE)
    server.wait_for_log(r"request_id=r2 .*ModelStreamInfer .* response_bytes=[1-9]")
    assert "Traceback" not in server.log


@pytest.mark.parametrize("text", ["x", "\u00e9", "%"])
def test_a_long_error_still_reaches_the_client(client, text):
    data = action_request("m", "raise " + text * 50_000)
    status, message = outcome(client, "ModelInfer", data, INFERENCE)
    assert status == "INTERNAL"
    assert text * 100 in message


def test_every_kind_of_error_has_a_status_of_its_own():
    assert len({status_of(ShoalError("", code))[0] for code in Code}) == len(Code)
    assert "secret" not in status_of(KeyError("secret"))[1]


def test_no_secret_is_in_a_workers_environment(server):
    (worker,) = server.workers()
    assert "hunter2" not in repr((worker.environ(), worker.cmdline()))
