"""Neither a stuck model nor idle streams can use up the connections that other clients need."""

import json
import threading
from contextlib import ExitStack

import grpc
import pytest

from tests.support.clients import grpc_calls
from tests.support.clients.grpc_calls import SERVICE, action_request, answers, channel
from tests.support.clients.raw_http import LIVE, Client, post
from tests.support.server import LIMIT_S, Server, tensor, wait_for
from tests.support.servers import action_models
from tests.support.servers.action_models import ask, deploy, start_action, wait_until_queued

pytestmark = pytest.mark.slow

LIMIT = 16
GRPC_MOST = LIMIT * 7 // 8
REFUSALS = 'shoal_server_refusals_total{cause="connections"}'
BODIES = {
    "infer": {"inputs": [tensor("action", "BYTES", [1, 1], [""])]},
    "generate": {"action": ""},
    "generate_stream": {"action": ""},
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    repository = action_models.Repository(tmp_path_factory.mktemp("ports"))
    flags = [action_models.EXPLICIT, f"--http-max-connections={LIMIT}"]
    with Server(repository, *flags, grpc=True) as server:
        server.repository = repository
        for model in ("stuck", "slow", "sound"):
            deploy(server, model)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(running, request):
    """The models `stuck` and `slow` are each busy with one request until `server.release()`."""
    gate = str(abs(hash(request.node.name)))
    held = [start_action(running, running.repository, m, f"wait {gate}") for m in ("stuck", "slow")]
    running.release = lambda: running.repository.open_gate(gate)
    yield running
    running.release()
    assert [one.result().status for one in held] == [200, 200]
    for model in ("stuck", "slow"):
        ask(running, model)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def queue(server, stack, model, route="infer"):
    """Queue a request on a new connection, and return the client.

    A health check is sent just before it, whose reply shows that the server has read both.
    """
    request = post(f"/v2/models/{model}/{route}", json.dumps(BODIES[route]).encode())
    client = stack.enter_context(Client(server, LIVE + request))
    assert client.reply().status == 200
    return client


@pytest.mark.parametrize("route", BODIES)
def test_the_newest_requests_for_a_stuck_model_make_way(server, stack, route):
    before = server.metrics().get(REFUSALS, 0)
    clients = [queue(server, stack, "stuck", route) for _ in range(LIMIT - 4)]
    others = [queue(server, stack, "slow", route) for _ in range(2)]
    late = [queue(server, stack, "stuck", route) for _ in range(LIMIT)]
    assert server.ready()
    assert ask(server, "sound").pid
    for client in late:
        reply = client.reply()
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert reply.error.endswith("the request was cancelled, as most wait for 'stuck'")
        assert client.rest() == b""
    failed = int(server.metrics()[REFUSALS] - before)
    wait_until_queued(server, "stuck", len(clients) + len(late) - failed)
    server.release()
    assert {client.reply().status for client in (*others, *clients[: LIMIT // 2])} == {200}


def test_a_client_that_has_just_connected_outlives_retries_for_a_stuck_model(server, stack):
    for _ in range(LIMIT):
        queue(server, stack, "stuck")

    def survives():  # Tried twice, as on a slow machine the client may look idle by then.
        with Client(server) as checker:
            queue(server, stack, "stuck")
            checker.send(LIVE)
            return checker.socket.recv(12) == b"HTTP/1.1 200"

    assert survives() or survives()


def test_silent_newcomers_cancel_no_short_backlog(server, stack):
    clients = [queue(server, stack, "stuck") for _ in range(3)]
    for _ in range(3 * LIMIT):
        stack.enter_context(Client(server))
    assert server.ready()
    server.release()
    assert [client.reply().status for client in clients] == [200] * 3


def test_a_stream_that_has_stalled_makes_way_but_not_one_that_has_just_sent(running, stack):
    code = """
def execute(self, requests):
    self.senders = [*getattr(self, "senders", []), requests[0].get_response_sender()]
    self.senders[-1].send(self.perform(""))
TritonPythonModel.execute = execute
"""
    deploy(running, "stalling", "model_transaction_policy { decoupled: true }", code)
    request = post("/v2/models/stalling/generate_stream", b'{"action": ""}')
    clients = []
    for _ in range(LIMIT):
        clients.append(stack.enter_context(Client(running, request)))
        assert clients[-1].peek().startswith(b"HTTP/1.1 200")
    assert running.get("/v2/health/live").status == 503
    wait_for(running.ready, "a stream to make way")


def grpc_call(server, stack, method, *requests):
    """Make a call on a connection of its own. A stream stays open after these requests."""
    over = threading.Event()
    stack.callback(over.set)

    def send():
        yield from requests
        if method != "ModelInfer":
            over.wait()

    def connected():
        own = stack.enter_context(channel(server.grpc_url))
        return grpc_calls.outcome(own, "ServerLive")[0] == "OK" and own

    path = method if method.startswith("/") else f"{SERVICE}/{method}"
    return wait_for(connected, "room for a connection").stream_stream(path)(send(), timeout=LIMIT_S)


@pytest.mark.parametrize("method", ["ModelStreamInfer", "/grpc.health.v1.Health/Watch"])
def test_idle_grpc_streams_make_way_but_not_one_with_a_request(server, stack, method):
    working = grpc_call(server, stack, "ModelStreamInfer", action_request("slow"))
    first = [b""] if "Watch" in method else []
    idle = [grpc_call(server, stack, method, *first) for _ in range(LIMIT + 2)]
    wait_for(lambda: answers(server.grpc_url), "a health check")
    assert working.is_active()
    assert sum(call.is_active() for call in idle) < LIMIT
    server.release()
    assert next(working)


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_grpc_calls_for_a_stuck_model_make_way(server, stack, method):
    other = grpc_call(server, stack, method, action_request("slow"))
    calls = [
        grpc_call(server, stack, method, action_request("stuck")) for _ in range(GRPC_MOST + 3)
    ]
    wait_for(lambda: sum(call.done() for call in calls) >= 4, "calls to make way")
    wait_until_queued(server, "stuck", GRPC_MOST - 1)
    assert [call.code() for call in calls if call.done()] == [grpc.StatusCode.UNAVAILABLE] * 4
    with channel(server.grpc_url) as client:
        assert grpc_calls.ask(client, "sound").pid
    waiting = [call for call in calls if not call.done()]
    server.release()
    assert all(next(call) for call in (other, *waiting))
