"""HAProxy, with the shipped files, passes on no call that changes a server."""

from contextlib import ExitStack

import grpc
import pytest

from tests.support.clients.grpc_calls import SERVICE, channel
from tests.support.clients.raw_http import exchange, post
from tests.support.server import HOST, LIMIT_S
from tests.system.fleet.balancer import Fleet

pytestmark = pytest.mark.fleet

PATHS = [
    "/v2/logging",
    "/v2/trace/setting",
    "/v2/models/even/trace/setting",
    "/v2/models/%zz/versions/1/trace/setting",
    "/v2/models/%00/trace/setting",
    "/v2/repository/models/even/load",
    "/v2/repository/models/infer/unload",
    "/v2/systemsharedmemory/region/r/register",
    "/v2/cudasharedmemory/unregister",
]
SPELLINGS = [
    lambda path: path,
    lambda path: f"//{path}",
    lambda path: f"http://test{path}",
    lambda path: f"{path}?/infer",
    lambda path: f"{path}#/infer",
    lambda path: f"{path[:-1]}%{ord(path[-1]):x}",
    lambda path: "/" + path[1:].replace("/", "%2F"),
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        fleet = Fleet(tmp_path_factory.mktemp("fleet"), stack, grpc=True)
        yield fleet
        assert not any("audit" in server.log for server in fleet.servers.values())


@pytest.mark.parametrize("path", PATHS)
def test_no_spelling_of_a_management_route_is_passed_on(fleet, path):
    for spell in SPELLINGS:
        reply = exchange(fleet, post(spell(path), b'{"log_info":false,"trace_rate":"1"}'))
        if "#" not in spell(path) or reply.status != 400:  # HAProxy may not even parse that.
            assert (reply.status, reply.error[:12]) == (403, "the balancer"), spell(path)


def test_the_index_is_passed_on(fleet):
    assert exchange(fleet, post("/v2/repository/index", b"")).status == 200


def status_of(client, call):
    path = call if call.startswith("/") else f"{SERVICE}/{call}"
    try:
        client.unary_unary(path)(b"", timeout=LIMIT_S)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_no_grpc_call_that_changes_a_server_is_passed_on(fleet):
    changes = ["LogSettings", "TraceSetting", "RepositoryModelLoad", "RepositoryModelUnload"]
    changes += [f"SystemSharedMemory{verb}" for verb in ("Register", "Unregister")]
    with channel(f"{HOST}:{fleet.grpc_port}") as client:
        for call in [*changes, f"/{SERVICE}/LogSettings", "%4cogSettings"]:
            assert status_of(client, call) == "PERMISSION_DENIED", call
        for call in ["ServerLive", "RepositoryIndex", "/grpc.health.v1.Health/Check"]:
            assert status_of(client, call) == "OK", call
        for version in ("v1", "v1alpha"):
            call = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
            assert status_of(client, call) == "OK", call
