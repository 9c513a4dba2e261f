"""gRPC's share in a server's life. tests/system/fleet/test_grpc.py has the slower cases."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from tests.support.clients.grpc_calls import ask, channel, load, order, outcome, wait_for_more
from tests.support.server import LIMIT_S, Server, wait_for
from tests.support.servers import probes
from tests.support.servers.probes import later

repository = probes.repository


def connections(process, port, status):
    try:
        held = process.net_connections()
    except psutil.NoSuchProcess:  # A stopping frontend may exit just after it was listed.
        return []
    return [one for one in held if (one.laddr[1], one.status) == (port, status)]


def wait_for_listeners(server, count):
    def listening():
        port = server.grpc_port
        return [one for one in server.frontends() if connections(one, port, psutil.CONN_LISTEN)]

    wait_for(lambda: len(listening()) == count, f"{count} frontends to listen")
    return listening()


def stop_under_load(server, repository):
    """Only a call that finds the port closed may fail, and one that has begun is finished."""
    with load(server.grpc_url, order("m")) as tally, channel(server.grpc_url) as patient:
        held = later(ask, patient, "slow", "wait gate")
        wait_for(lambda: repository.batches("slow"), "the slow call to begin")
        wait_for_more(tally)
        server.process.terminate()
        wait_for(lambda: len(tally) > 1, "the port to close")
        wait_for_listeners(server, 0)
        repository.open("gate")
        assert held.result().model == "slow"
        assert server.process.wait(LIMIT_S) == 0
    assert not [key for key in tally if key != "OK" and "failed to connect" not in key]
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
                assert connections(frontend, server.grpc_port, psutil.CONN_ESTABLISHED)
        for worker in server.workers():
            assert "grpc" not in Path(f"/proc/{worker.pid}/maps").read_text()
        with closing(Server(repository, f"--grpc-port={server.grpc_port}", grpc=True)) as second:
            assert second.process.wait(LIMIT_S) == 1
            assert "Address already in use; see --grpc-address" in second.log
        stop_under_load(server, repository)


def test_only_grpcs_own_threads_give_way_to_others(repository):
    repository.add("m")
    with Server(repository, grpc=True) as server:
        (frontend,) = wait_for_listeners(server, 1)
        policies = {
            Path(f"/proc/{thread.id}/comm").read_text().strip(): os.sched_getscheduler(thread.id)
            for thread in frontend.threads()
        }
        assert policies["event_engine"] == os.SCHED_BATCH
        assert os.sched_getscheduler(frontend.pid) == os.SCHED_OTHER
