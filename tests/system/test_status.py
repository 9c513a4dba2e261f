"""The agent port, `shoal status` and `shoal top`, on a real server."""

import json
import re
import socket
from contextlib import ExitStack, closing

import pytest

from shoal.config.server.flags import read_settings
from shoal.errors import ShoalError
from shoal.scheduler.shell.health.agent_port import MAX_CONNECTIONS
from tests.support.clients.agent import agent_reply, free_ports
from tests.support.paths import ROOT
from tests.support.server import HOST, Server, wait_for
from tests.support.servers.action_models import Repository, ask, send

PAGE = ROOT / "docs/operate/status.md"
LENIENT = "--exit-on-error=false", "--strict-readiness=false"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("status")).add("m").add("bad", "nonsense: 1")
    (port,) = free_ports(1)
    with Server(repository, f"--agent-port={port}", *LENIENT) as server:
        server.agent_port = port
        yield server


def test_the_agent_answers_whether_or_not_its_clients_speak_or_read(server):
    with ExitStack() as silent:
        for _ in range(3 * MAX_CONNECTIONS):
            silent.enter_context(socket.create_connection((HOST, server.agent_port)))
        for greeting in (b"", b"hello\n"):
            assert re.fullmatch(r"up ready \d+%\n", agent_reply(server.agent_port, greeting))


def test_a_busy_agent_port_fails_the_start(server):
    with closing(Server(server.runtime_dir, f"--agent-port={server.agent_port}")) as second:
        assert second.process.wait() == 1
        assert "Address already in use; see --agent-address and --agent-port" in second.log


@pytest.mark.parametrize(("port", "other"), [(8000, "--http-port"), (8002, "--metrics-port")])
def test_the_agent_cannot_share_a_port(port, other):
    with pytest.raises(ShoalError, match=f"--agent-port.*{other}"):
        read_settings([f"--agent-port={port}"], {})


def test_the_json_has_the_documented_shape_and_the_workers_facts(server):
    assert send(server, "m", "exit").status == 500
    pid = ask(server, "m").pid
    result = server.command("status", "--json", "--interval-secs=0.01")
    status = json.loads(result.stdout)
    (model,), (failure,) = status["models"], status["load_failures"]
    (instance,) = model["instances"]
    assert (result.returncode, status["ready"], status["frontends"]) == (0, True, 1)
    assert (model["successes"], model["failures"], model["restarts"]) == (1, 1, 1)
    assert (instance["pid"], instance["state"], instance["restarts"]) == (pid, "idle", 1)
    assert model["p99_ms"] >= model["p50_ms"] > 0
    assert failure["model"] == "bad" and "nonsense" in failure["reason"]
    example = json.loads(PAGE.read_text().partition("```json\n")[2].partition("```")[0])
    assert shape(status) == shape(example)


def shape(value):
    """Return a JSON value with only its structure, and None for each scalar."""
    if isinstance(value, list):
        return [shape(one) for one in value]
    return {key: shape(one) for key, one in value.items()} if isinstance(value, dict) else None


def test_a_drained_server_says_so_to_the_agent_and_in_the_exit_status(server):
    server.command("drain")
    try:
        assert agent_reply(server.agent_port).startswith("up drain ")
        result = server.command("status", "--interval-secs=0")
    finally:
        server.command("undrain")
    assert (result.returncode, result.stdout[:19]) == (3, "Not ready: draining")
    wait_for(lambda: agent_reply(server.agent_port).startswith("up ready "))


def test_top_prints_plain_tables_when_it_has_no_terminal(server):
    result = server.command("top", "--count=2", "--interval-secs=0.1")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(re.findall(r"(?m)^m/1 +ready", result.stdout)) == 2
    assert "\x1b" not in result.stdout
