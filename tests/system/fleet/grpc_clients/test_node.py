"""What grpcurl cannot do: compress requests, and make many calls on one connection."""

import json

import pytest

from tests.support.server import LIMIT_S, Server, wait_for
from tests.support.servers.action_models import EXPLICIT
from tests.support.servers.frontend_models import Gate
from tests.support.servers.grpc_models import echo, gated, tensor, write_models
from tests.system.fleet.grpc_clients.clients import as_dict
from tests.system.fleet.grpc_clients.relay import counting_relay

pytestmark = pytest.mark.fleet


def report(process):
    """Wait for one of Node's programs to end, and return what it printed."""
    printed, errors = process.communicate(timeout=LIMIT_S)
    assert process.returncode == 0, errors
    return json.loads(printed)


@pytest.mark.parametrize(
    ("method", "compression", "size_bytes"),
    [
        ("ModelInfer", "gzip", 10_000),
        ("ModelInfer", "gzip", 5_000_000),
        ("ModelInfer", "deflate", 5_000_000),
        ("ModelStreamInfer", "gzip", 5_000_000),
    ],
)
def test_compressed_requests(server, node, method, compression, size_bytes):
    raw = [b"shoal" * (size_bytes // 5)]
    request = echo(tensor("UINT8", size_bytes), raw=raw)
    with counting_relay(server.grpc_port) as traffic:
        response = node.call(traffic.address, method, request, compression=compression).response
    response = response if method == "ModelInfer" else response.infer_response
    assert response.raw_output_contents == raw
    assert traffic.request_bytes < size_bytes // 10


def test_thousands_of_deadlines_that_expire_at_once_do_not_close_the_connection(server, node):
    options = {"request": as_dict(gated("late")), "calls": 2500, "timeout_s": 3}
    with Gate(server) as gate, counting_relay(server.grpc_port) as traffic:
        with node.run("expire.js", traffic.address, **options) as process:
            assert report(process) == {"counts": {"DEADLINE_EXCEEDED": 2500}, "live": "OK"}
        gate.wait_for_queue(0)
    assert traffic.connections == 1


def test_a_stop_under_load_fails_no_call_except_by_refusing_to_connect(node, tmp_path):
    flags = EXPLICIT, "--load-model=gated"
    options = {"request": as_dict(gated("busy")), "timeout_s": LIMIT_S}
    with Server(write_models(tmp_path / "models"), *flags, grpc=True) as server:
        server.folder = tmp_path
        with Gate(server) as gate, node.run("load.js", server.grpc_url, **options) as process:
            gate.open()
            wait_for(lambda: len(gate.calls) > 500 or process.poll() is not None, "the load")
            server.process.terminate()
            counts = report(process)
        assert server.process.wait(LIMIT_S) == 0
    answered = counts.pop("OK")
    unconnected = "UNAVAILABLE: No connection established"
    assert [failure for failure in counts if not failure.startswith(unconnected)] == []
    assert answered == len(gate.calls) > 500  # So no call that failed had run.
