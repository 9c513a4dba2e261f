"""gRPC across several frontends and at shutdown. fleet/test_grpc.py has the slower cases."""

from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from tests.support.clients.grpc_calls import (
    action_request,
    ask,
    channel,
    load,
    outcome,
    sockets_of,
    wait_for_listeners,
    wait_for_more,
)
from tests.support.server import LIMIT_S, Server, in_thread, wait_for


def stop_under_load(server, repository):
    """Stop the server under load. Only a call that finds the port closed may fail."""
    with load(server.grpc_url, action_request("m")) as counts, channel(server.grpc_url) as patient:
        held = in_thread(ask, patient, "slow", "wait gate")
        wait_for(lambda: repository.batches("slow"), "the slow call to begin")
        wait_for_more(counts)
        server.process.terminate()
        wait_for(lambda: len(counts) > 1, "the port to close")
        wait_for_listeners(server, 0)
        repository.open_gate("gate")
        assert held.result().model == "slow"
        assert server.process.wait(LIMIT_S) == 0
    assert not [key for key in counts if key != "OK" and "failed to connect" not in key]
    assert "Traceback" not in server.log


def test_two_frontends_share_the_port_and_stop_without_failing_a_call(repository):
    with Server(repository.add("m").add("slow"), "--frontends=2", grpc=True) as server:
        frontends = wait_for_listeners(server, 2)
        with ExitStack() as stack:
            for _ in range(24):
                assert (
                    outcome(stack.enter_context(channel(server.grpc_url)), "ServerLive")[0] == "OK"
                )
            for frontend in frontends:
                assert sockets_of(frontend, server.grpc_port, psutil.CONN_ESTABLISHED)
        for worker in server.workers():
            assert "grpc" not in Path(f"/proc/{worker.pid}/maps").read_text()
        with closing(Server(repository, f"--grpc-port={server.grpc_port}", grpc=True)) as second:
            assert second.process.wait(LIMIT_S) == 1
            assert "Address already in use; see --grpc-address" in second.log
        stop_under_load(server, repository)
