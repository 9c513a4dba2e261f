"""A process that stalls is noticed, but not blamed if the whole server was frozen with it."""

import signal
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import tritonclient.grpc as grpcclient

from shoal.ipc.memory_socket import CALL_LIMIT_S
from shoal.linux.stalls import STALL_LIMIT_S
from tests.support.clients.agent import agent_reply, free_ports
from tests.support.server import Server, alive, in_thread, wait_for
from tests.support.servers.action_models import Repository, ask, option, report, send, start_action

pytestmark = pytest.mark.slow

MIB = 1 << 20
# `large` makes its reply only once the gate is open, and needs a new segment for it.
ACTIONS = "ACTIONS['large'] = lambda gate: wait_at(gate) or 'x' * (1 << 20)\n"
STREAMER = """
import time, numpy as np, triton_python_backend_utils as pb
from pathlib import Path
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        gate = Path(pb.get_input_tensor_by_name(requests[0], "action").as_numpy().item().decode())
        for number in range(8):
            text = np.array([["x" * (300 << 10)]], object)
            sender.send(pb.InferenceResponse([pb.Tensor("report", text)]))
            while not gate.exists():
                gate.with_suffix(".begun").touch()
                time.sleep(0.005)
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
HOOK = "TritonPythonModel.is_ready = lambda self: True\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("stalls"))
    repository.add("m", option("execution_timeout_ms", 5000), ACTIONS).add("hooked", code=HOOK)
    repository.configure("streamer", "model_transaction_policy { decoupled: true }")
    repository.write("streamer/1/model.py", STREAMER)
    (port,) = free_ports(1)
    with Server(
        repository, f"--agent-port={port}", "--http-read-timeout-secs=3", grpc=True
    ) as server:
        server.repository, server.agent_port = repository, port
        yield server


@contextmanager
def stopped(*processes):
    def resume(process):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGCONT)

    with ExitStack() as stack:
        for process in reversed(processes):  # So that they resume in the order given.
            process.send_signal(signal.SIGSTOP)
            stack.callback(resume, process)
        yield


def lasting_processes(server):
    """Codec helpers are left out, since they start for a large body and exit when idle."""
    return set(server.descendants()) - set(server.helpers())


def test_a_stalled_scheduler_is_not_ready_and_costs_nothing_when_it_resumes(server):
    repository, family = server.repository, lasting_processes(server)
    gate = repository.control_dir / "scheduler"
    stream = in_thread(server.post, "/v2/models/streamer/generate_stream", {"action": str(gate)})
    wait_for(lambda: gate.with_suffix(".begun").exists() or stream.done(), "the stream")
    held = start_action(server, repository, "m", "large scheduler")
    with (
        stopped(psutil.Process(server.pid)),
        grpcclient.InferenceServerClient(server.grpc_url) as client,
    ):
        stopped_s = time.monotonic()
        hook = in_thread(server.ready, "hooked")
        repository.open_gate("scheduler")
        wait_for(lambda: not server.ready(), "unreadiness")
        assert server.get("/v2/health/ready").error == "the scheduler is not responding"
        assert [hook.result(), server.ready("m")] == [False, False]
        assert [client.is_server_ready(), client.is_model_ready("m")] == [False, False]
        refusal = send(server, "m", "echo " + "x" * 2 * MIB)
        assert (refusal.status, refusal.error) == (503, "the scheduler is not responding")
        assert server.get("/v2/health/live").status == 200
        time.sleep(max(stopped_s + CALL_LIMIT_S + 1 - time.monotonic(), 0))
    assert stream.result().body.count(b"x" * (300 << 10)) == 8
    assert len(report(held.result()).result) == MIB
    wait_for(server.ready, "readiness")
    before_ms = time.time() * 1000
    assert len(ask(server, "m", "echo " + "x" * 2 * MIB).result) == 2 * MIB
    assert server.statistics("m")["last_inference"] > before_ms - 2000
    assert lasting_processes(server) == family
    assert "the scheduler stood still for" in server.log
    wait_for(lambda: server.shared_bytes() < MIB, "the segments to be returned")


def test_a_freeze_of_every_process_costs_nothing(server):
    (frontend,) = server.frontends()
    family = lasting_processes(server)
    held = start_action(server, server.repository, "m", "wait freeze")
    watchers = [psutil.Process(server.pid), frontend.parent()]
    with stopped(*family.difference(watchers)):
        with stopped(*watchers):
            time.sleep(STALL_LIMIT_S + 1)
        time.sleep(1)  # The two watchers run their checks before the others resume.
    server.repository.open_gate("freeze")
    assert held.result().status == 200
    assert server.ready()
    assert lasting_processes(server) == family


def test_a_stalled_frontend_is_replaced_and_the_agent_says_so_meanwhile(server):
    (frontend,) = server.frontends()
    arbiter, worker = frontend.parent(), ask(server, "m").pid
    with stopped(frontend):
        wait_for(lambda: agent_reply(server.agent_port).startswith("down drain"), "the agent")
        assert "no frontend is responding" in server.command("status").stdout
        wait_for(lambda: not alive(frontend), "the frontend to be killed", limit_s=30)
    assert ask(server, "m").pid == worker
    assert [one.parent() for one in server.frontends()] == [arbiter]
    assert f"frontend {frontend.pid} has stood still" in server.log
    wait_for(lambda: agent_reply(server.agent_port).startswith("up ready"), "the agent")


def test_a_stalled_arbiter_is_replaced(server):
    (frontend,) = server.frontends()
    arbiter, worker = frontend.parent(), ask(server, "m").pid
    with stopped(arbiter):
        wait_for(lambda: not alive(arbiter), "the arbiter to be killed", limit_s=30)
    assert ask(server, "m").pid == worker
    assert not alive(frontend)
    assert "Gunicorn's arbiter has stood still" in server.log
