"""Full queues, full memory, and clients that are slow or hang up."""

from contextlib import ExitStack

import pytest

from tests.support.clients.raw_http import ECHO, Client, exchange, post_binary
from tests.support.server import wait_for
from tests.support.servers.frontend_models import Gate, server_fixture

MIB = 1 << 20
INPUT_BYTES = 24 * MIB  # Inputs may take half of the budget.
QUEUE_SIZE = 5

server = server_fixture(
    ["gated", "echo"],
    f"--shm-budget={2 * INPUT_BYTES}",
    f"--max-queue-bytes={2 * INPUT_BYTES}",
    f"--max-queue-size={QUEUE_SIZE}",
)


@pytest.fixture
def connect(server):
    with ExitStack() as clients:
        yield lambda first=b"": clients.enter_context(Client(server, first))


def gated(name, size_bytes=1):
    """A request to which the answer is its size."""
    return post_binary("/v2/models/gated/infer", "x", b"\1" * size_bytes, id=name)


def assert_told_to_retry(server, reply, expected):
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert expected in reply.error
    assert server.get("/v2/health/live").status == 200
    assert server.ready()


def wait_until_nothing_is_pinned(server):
    """A request for nearly all that inputs may take fits only then."""
    request = gated("large", INPUT_BYTES - MIB)
    wait_for(lambda: exchange(server, request).status == 200, "the memory to be free", limit_s=20)


def test_the_queued_work_of_clients_that_hang_up_never_runs(server, connect):
    cancelled = 'nv_inference_request_failure{model="gated",reason="CANCELED",version="1"}'
    before = server.metrics()[cancelled]
    with Gate(server) as gate:
        first = connect(gated("first"))
        wait_for(lambda: gate.calls, "the first request to run")
        leavers = [connect(gated("leaver", 100_000)) for _ in range(5)]
        gate.wait_for_queue(5)
        for leaver in leavers:
            leaver.close()
        gate.wait_for_queue(0)
    assert first.reply().outputs == {"y": [1]}
    assert exchange(server, gated("last", 2)).outputs == {"y": [2]}
    assert gate.calls == ["first", "last"]
    assert server.metrics()[cancelled] == before + 5


def test_a_full_queue_refuses_at_once(server, connect):
    with Gate(server) as gate:
        clients = [connect(gated("running"))]
        wait_for(lambda: gate.calls, "the first request to run")
        clients += [connect(gated("queued")) for _ in range(QUEUE_SIZE)]
        gate.wait_for_queue(QUEUE_SIZE)
        assert_told_to_retry(server, exchange(server, gated("refused")), "queue")
    assert [client.reply().status for client in clients] == [200] * (1 + QUEUE_SIZE)
    assert "refused" not in gate.calls


def test_full_shared_memory_refuses_at_once_and_recovers(server, connect):
    wait_until_nothing_is_pinned(server)
    with Gate(server) as gate:
        first = connect(gated("running", 14 * MIB))
        wait_for(lambda: gate.calls, "the first request to run")
        reply = exchange(server, gated("refused", 14 * MIB))
        assert_told_to_retry(server, reply, "shared memory is full")
    assert first.reply().outputs == {"y": [14 * MIB]}
    wait_until_nothing_is_pinned(server)


def test_a_stalled_upload_pins_no_shared_memory_and_can_still_finish(server, connect):
    request = gated("slow", 10 * MIB)
    slow = connect(request[:-1000])
    silent = [connect(request[:1000]) for _ in range(20)]
    assert exchange(server, gated("other")).outputs == {"y": [1]}
    wait_until_nothing_is_pinned(server)
    for client in silent:
        client.close()
    slow.send(request[-1000:])
    assert slow.reply().outputs == {"y": [10 * MIB]}


def test_a_reply_that_is_not_read_pins_no_shared_memory(server, connect):
    tail = bytes(range(256)) * (9 * MIB // 256)
    request = post_binary(ECHO, "UINT8", tail, parameters={"binary_data_output": True})

    def answered():
        client = connect(request)
        return client if client.peek().startswith(b"HTTP/1.1 200") else None

    slow = wait_for(answered, "earlier requests' memory to be free", limit_s=20)
    # Inputs and outputs of this size fit together only if the unread output's block is free.
    larger = post_binary(ECHO, "UINT8", bytes(20 * MIB), parameters={"binary_data_output": True})
    wait_for(lambda: exchange(server, larger).status == 200, "the output's block", limit_s=20)
    assert slow.reply().body.endswith(tail)


def test_refused_and_abandoned_uploads_leave_no_block_behind(server):
    request = gated("any", 2 * MIB)
    for _ in range(3):
        assert exchange(server, request.replace(b"gated", b"other", 1)).status == 404
        assert exchange(server, request.replace(b"UINT8", b"INT32", 1)).status == 400
        Client(server, request[:-1]).close()
        Client(server, request).close()
    wait_until_nothing_is_pinned(server)
