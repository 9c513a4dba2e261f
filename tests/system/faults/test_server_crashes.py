"""The death of a frontend, of Gunicorn or of the scheduler, and leaks of memory or processes."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from tests.support.backends import onnx_model, write_model
from tests.support.server import Server, in_thread, tensor, wait_for
from tests.support.servers.action_models import (
    EXPLICIT,
    ask,
    load,
    send,
    start_action,
    unload,
    wait_until_gone,
    wait_until_queued,
)

pytestmark = pytest.mark.slow

MIB = 1 << 20


def resident_bytes(server):
    return sum(one.memory_info().rss for one in [psutil.Process(server.pid), *server.descendants()])


def test_a_dead_frontend_or_gunicorn_is_replaced_and_its_memory_reclaimed(repository):
    with Server(repository.add("m")) as server:
        worker = ask(server, "m").pid
        for role in ("frontend", "gunicorn"):
            (frontend,) = server.frontends()
            held = start_action(server, repository, "m", f"wait {role}")
            queued = in_thread(send, server, "m", "echo " + "x" * MIB)
            wait_until_queued(server, "m", 1)
            assert server.shared_bytes() > MIB

            (frontend if role == "frontend" else frontend.parent()).kill()
            assert isinstance(held.exception(), ConnectionError)
            assert isinstance(queued.exception(), ConnectionError)
            wait_until_queued(server, "m", 0)  # Asks the replacement, on the same port.
            repository.open_gate(role)
            assert ask(server, "m").pid == worker
            wait_until_gone([frontend])
            wait_for(lambda: server.shared_bytes() < MIB, "the dead frontend's memory")
        assert not any(batch[0].startswith("echo") for batch in repository.batches("m"))
        assert "Gunicorn was killed by SIGKILL" in server.log


def test_a_killed_scheduler_takes_every_process_with_it(repository):
    with Server(repository.add("m")) as server:
        ask(server, "m", "children")
        start_action(server, repository, "m", "hang")
        family = server.descendants()
        server.process.kill()
        wait_until_gone(family)


def test_a_scheduler_without_descriptors_refuses_work_and_recovers(repository):
    with Server(repository.add("m")) as server:
        ask(server, "m")
        limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        refusal = send(server, "m", "echo " + "x" * MIB)
        assert refusal.status == 503
        assert "out of file descriptors" in refusal.error
        assert send(server, "m", "exit").status == 500
        server.wait_for_log("the worker could not be started")
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)
        wait_for(lambda: send(server, "m").status == 200, "recovery")


def test_a_frontend_answers_503_until_the_next_scheduler(repository, tmp_path):
    repository.add("m")
    folder = tmp_path / "run"
    with Server(None, command="frontend", folder=folder, ready=False) as front:
        assert front.get("/v2/health/live").status == 200
        frontends = front.frontends()
        for ending in (signal.SIGKILL, signal.SIGTERM):
            refusal = send(front, "m")
            assert (refusal.status, refusal.error) == (503, "the scheduler is not running")
            assert "Retry-After" in refusal.headers
            assert not front.ready()
            with Server(repository, command="scheduler", folder=folder) as scheduler:
                wait_for(front.ready, "the frontend to connect")
                held = start_action(front, repository, "m", f"wait {ending.name}")
                family = scheduler.descendants()
                scheduler.process.send_signal(ending)
                wait_for(lambda: not front.ready(), "unreadiness")
                repository.open_gate(ending.name)
                assert held.result().status == (200 if ending == signal.SIGTERM else 503)
                assert scheduler.process.wait() == (0 if ending == signal.SIGTERM else -ending)
                wait_until_gone(family)
            wait_for(lambda: "not running" in send(front, "m").error, "the frontend to notice")
        assert front.frontends() == frontends
        front.process.terminate()
        assert front.process.wait() == 0


def test_the_name_of_a_segment_whose_creator_was_killed_is_removed(repository):
    die_before_unlinking = (
        "import posix_ipc; create = posix_ipc.SharedMemory\n"
        "posix_ipc.SharedMemory = lambda *arguments: create(*arguments) and os._exit(9)"
    )
    unrelated = Path(f"/dev/shm/shoal-{os.getpid()}-{'0' * 24}")
    with Server(repository.add("m", code=die_before_unlinking)) as server:
        (victim,) = repository.pids("m")
        unrelated.touch()
        try:
            assert "exited with status 9" in send(server, "m").error
            assert not list(Path("/dev/shm").glob(f"shoal-{victim}-*"))
            assert unrelated.exists()
        finally:
            unrelated.unlink()


def test_memory_returns_after_loading_and_unloading_a_large_model(repository):
    model = onnx_model("g (int64[1] i) => (float[1] y) { y = Gather(table, i) }")
    table = np.arange(50 * MIB // 4, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    write_model(repository.root / "large", "", {"1/model.onnx": model})

    def cycle():
        assert load(server, "large").status == 200
        assert server.infer("large", tensor("i", "INT64", [1], [12345])).outputs == {"y": [12345]}
        unload(server, "large")
        wait_for(lambda: not still_there(), "the worker to exit")

    def still_there():
        return server.workers() or "UNLOADING" in str(server.post("/v2/repository/index").json)

    with Server(repository, EXPLICIT) as server:
        cycle()
        scheduler = psutil.Process(server.pid)
        memory_bytes, shared_bytes = resident_bytes(server), server.shared_bytes()
        descriptors = scheduler.num_fds()
        for _ in range(19):
            cycle()
        assert resident_bytes(server) < memory_bytes + 4 * MIB
        assert server.shared_bytes() == shared_bytes
        wait_for(lambda: scheduler.num_fds() <= descriptors, "the descriptors to close")
