"""`shoal frontend` without systemd: its own process watches Gunicorn's arbiter."""

import signal

import psutil
import pytest

from tests.support.server import Server, wait_for
from tests.support.servers.action_models import wait_until_gone

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    with Server(None, command="frontend", ready=False, grpc=True) as server:
        assert server.get("/v2/health/live").status == 200
        yield server


def family(server):
    """Return Gunicorn's arbiter, followed by its frontends."""
    (arbiter,) = psutil.Process(server.pid).children()
    return [arbiter, *arbiter.children()]


def test_a_stalled_arbiter_is_replaced_and_a_client_waits_meanwhile(server):
    arbiter, frontend = family(server)
    arbiter.suspend()
    frontend.kill()
    wait_until_gone([frontend])
    assert server.get("/v2/health/live").status == 200
    wait_until_gone([arbiter])
    assert "arbiter has stood still" in server.log
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_signals_reach_the_arbiter(server):
    arbiter, frontend = family(server)
    server.process.send_signal(signal.SIGHUP)
    wait_until_gone([frontend])
    assert wait_for(arbiter.children, "another frontend")
    assert server.get("/v2/health/live").status == 200


@pytest.mark.parametrize(("killed", "status"), [("command", -9), ("arbiter", 137)])
def test_nothing_outlives_a_kill(server, killed, status):
    processes = family(server)
    server.descendants()  # Records them, so that `close` kills any that are left.
    (server.process if killed == "command" else processes[0]).kill()
    assert server.process.wait(30) == status
    wait_until_gone(processes)
