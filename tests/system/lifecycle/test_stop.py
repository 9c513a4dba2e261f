"""Stopping a server with SIGTERM or Ctrl-C, and draining it with `shoal drain`."""

import http.client
import os
import signal
import socket
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.server import HOST, LIMIT_S, Server, in_thread, wait_for
from tests.support.servers.action_models import (
    ask,
    on_initialize,
    report,
    send,
    start_action,
    wait_until_queued,
)

pytestmark = pytest.mark.slow

WELL_BEFORE_THE_DEFAULT_LIMIT_S = 15


def refuses_connections(server):
    try:
        socket.create_connection((HOST, server.port)).close()
    except ConnectionError:
        return True
    return False


def assert_clean_exit(server):
    assert server.process.wait(WELL_BEFORE_THE_DEFAULT_LIMIT_S) == 0
    assert not server.descendants()
    assert not server.runtime_dir.exists()
    assert "Traceback" not in server.log


def test_sigterm_finishes_what_was_accepted_and_finalizes(repository):
    with Server(repository.add("m")) as server:
        idle = http.client.HTTPConnection(HOST, server.port, timeout=LIMIT_S)
        with closing(idle):
            idle.request("GET", "/v2/health/live")
            idle.getresponse().read()
            held = start_action(server, repository, "m", "wait gate")
            queued = in_thread(send, server, "m", "echo queued")
            wait_until_queued(server, "m", 1)
            server.descendants()

            server.process.terminate()
            wait_for(lambda: refuses_connections(server), "the port to close")
            assert not repository.journal("m", "finalize")
            repository.open_gate("gate")
            assert held.result().status == 200
            assert report(queued.result()).result == "queued"
            assert_clean_exit(server)
            assert idle.sock.recv(1) == b""
        assert repository.journal("m")[-1].event == "finalize"


def test_the_server_is_unready_but_serves_while_it_drains(repository):
    with Server(repository.add("m"), "--drain-secs=3600") as server:
        assert server.command("drain").returncode == 0
        assert not server.ready()
        assert server.get("/v2/health/live").status == 200
        assert ask(server, "m", "echo drained").result == "drained"
        assert server.command("undrain").returncode == 0
        assert server.ready()

        server.process.terminate()
        wait_for(lambda: not server.ready(), "unreadiness")
        server.process.terminate()
        server.command("undrain")
        assert not server.ready()
        assert ask(server, "m", "echo stopping").result == "stopping"
        server.descendants()
        server.process.send_signal(signal.SIGINT)  # Cuts the drain short.
        assert_clean_exit(server)


def test_a_hung_model_or_finalize_does_not_hold_up_the_exit(repository):
    repository.add("hung").add("never_finalizes", code="def on_finalize(): hang()")
    with Server(repository, "--drain-secs=0.2", "--exit-timeout-secs=3") as server:
        ask(server, "never_finalizes", "children")
        held = start_action(server, repository, "hung", "hang")
        server.descendants()
        server.process.terminate()
        assert (held.result().status, held.result().error) == (503, "the server is stopping")
        assert_clean_exit(server)


def test_ctrl_c_finalizes_and_leaves_no_process_and_no_shared_memory(repository):
    untidy = "import threading; threading.Thread(target=hang).start(); sys.stdout.close()"
    with Server(repository.add("m").add("untidy", code=untidy), "--frontends=2") as server:
        ask(server, "m", "children")
        family = server.descendants()
        os.killpg(server.pid, signal.SIGINT)
        assert_clean_exit(server)
        assert repository.journal("m", "finalize")
        assert repository.journal("untidy", "finalize")
        assert not [name for one in family for name in Path("/dev/shm").glob(f"shoal-{one.pid}-*")]


def test_a_second_ctrl_c_gives_up_on_a_hung_request(repository):
    with Server(repository.add("m")) as server:
        held = start_action(server, repository, "m", "hang")
        server.descendants()
        os.killpg(server.pid, signal.SIGINT)
        wait_for(lambda: refuses_connections(server), "the port to close")
        os.killpg(server.pid, signal.SIGINT)
        assert held.result().status == 503
        assert_clean_exit(server)


@pytest.mark.parametrize("moment", ["a child", "the scan", "a frontend", "a loading model"])
def test_ctrl_c_during_start_up_leaves_nothing(repository, moment):
    with closing(Server(repository.add("m", code=on_initialize("hang()")))) as server:
        reached = {
            "a child": server.descendants,
            "the scan": lambda: "_upb" in Path(f"/proc/{server.pid}/maps").read_text(),
            "a frontend": server.frontends,
            "a loading model": lambda: repository.pids("m"),
        }
        wait_for(reached[moment], moment)
        server.descendants()
        os.killpg(server.pid, signal.SIGINT)
        assert_clean_exit(server)


def test_a_frontend_that_misses_the_first_sigterm_does_not_hold_up_the_exit(repository, tmp_path):
    """Between its fork and its own signal handlers, a frontend still has Gunicorn's."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "if 'shoal.frontend' in sys.orig_argv:\n"
        "    def miss_one():\n"
        "        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "        print('forked', flush=True)\n"
        "        signal.sigwait([signal.SIGTERM])\n"
        "        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])\n"
        "    os.register_at_fork(after_in_child=miss_one)\n"
    )
    with Server(repository, env={"PYTHONPATH": str(tmp_path)}, ready=False) as server:
        server.wait_for_log("forked")
        server.descendants()
        server.process.terminate()
        assert_clean_exit(server)
