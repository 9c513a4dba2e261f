"""A worker that exits, crashes or hangs fails as few requests as possible, and is replaced."""

import re

import psutil
import pytest

from tests.support.server import alive, in_thread, wait_for
from tests.support.servers.action_models import (
    BATCHES_OF_FOUR,
    ask,
    deploy,
    index,
    load,
    on_initialize,
    option,
    report,
    send,
    send_together,
    start_action,
    unload,
    wait_until_gone,
    wait_until_queued,
)


def test_a_death_fails_its_own_request_and_nothing_else(server):
    deploy(server, "crashing")
    deploy(server, "bystander")
    bystander = ask(server, "bystander").pid
    deaths = {
        "exit": "exited with status 13",
        "segfault": "was killed by SIGSEGV",
        "kill": "was killed by SIGKILL",
    }
    for action, cause in deaths.items():
        victim = ask(server, "crashing").pid
        reply = send(server, "crashing", action, id=f"id of {action}")
        assert (reply.status, reply.error) == (
            500,
            f"the worker of model 'crashing' version 1 {cause}",
        )
        assert not psutil.pid_exists(victim)  # Not even as a zombie.
        assert server.ready()
        server.wait_for_log(f"model 'crashing' version 1: the worker {cause}; .*'id of {action}'")
    assert ask(server, "crashing", "echo alive").result == "alive"
    assert ask(server, "bystander").pid == bystander
    server.wait_for_log(r"stack of worker crashing_0/1:\n(    .*\n)*.*line \d+ in segfault")


@pytest.mark.slow
def test_sys_exit_fails_its_request_and_spares_the_worker(server):
    deploy(server, "quitter")
    worker = ask(server, "quitter").pid
    reply = send(server, "quitter", "sys.exit")
    assert (reply.status, reply.error) == (500, "RuntimeError: the model raised SystemExit(0)")
    assert ask(server, "quitter").pid == worker


def test_a_fork_that_returns_from_execute_cannot_answer_for_its_worker(server):
    deploy(server, "forking")
    worker = ask(server, "forking").pid
    for action in ("fork echo", "fork raise"):
        assert ask(server, "forking", action).result == "parent"
    assert ask(server, "forking").pid == worker


def test_queued_requests_wait_for_the_replacement(server):
    deploy(server, "queued")
    victim = ask(server, "queued").pid
    doomed = start_action(server, server.repository, "queued", "hang")
    waiting = [in_thread(ask, server, "queued", f"echo {number}") for number in range(3)]
    wait_until_queued(server, "queued", 3)
    psutil.Process(victim).kill()
    assert doomed.result().status == 500
    assert [future.result().result for future in waiting] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("bad_action", "cause"), [("segfault", "SIGSEGV"), ("index 3", "IndexError: list index out of")]
)
def test_only_the_culprit_of_a_batch_fails(server, bad_action, cause):
    model = bad_action.split()[0]
    deploy(server, model, BATCHES_OF_FOUR + option("retry", "true"))
    *innocent, culprit = send_together(server, model, "index 0", "index 1", "index 2", bad_action)
    assert [report(reply).result for reply in innocent] == [10, 11, 12]
    assert culprit.status == 500
    assert cause in culprit.error
    assert list(map(len, server.repository.batches(model))) == [4, 1, 1, 1, 1]


def test_a_lone_request_is_not_run_again(server):
    deploy(server, "lone")
    assert send(server, "lone", "raise once").error == "ValueError: once"
    ask(server, "lone")
    assert server.repository.batches("lone") == [["raise once"], [""]]


@pytest.mark.parametrize("bad_action", ["raise no", "exit"])
def test_by_default_a_batch_fails_whole_and_runs_once_and_then_requests_run_singly(
    server, bad_action
):
    model = f"effects_{bad_action.split()[0]}"
    deploy(server, model, BATCHES_OF_FOUR)
    for statuses in ([500] * 4, [200, 200, 200, 500]):
        assert [
            reply.status for reply in send_together(server, model, "", "", "", bad_action)
        ] == statuses
    assert list(map(len, server.repository.batches(model))) == [4, 1, 1, 1, 1]


def test_a_batch_that_overruns_fails_whole_and_its_stack_is_logged(server):
    deploy(server, "stuck", BATCHES_OF_FOUR + option("execution_timeout_ms", 500))
    (victim,) = server.repository.pids("stuck")
    for reply in send_together(server, "stuck", "", "", "", "hang"):
        assert reply.status == 500
        assert "longer than 500 ms (shoal.execution_timeout_ms)" in reply.error
    server.wait_for_log(r'stuck/1/model\.py", line \d+ in hang')
    assert victim not in {report(reply).pid for reply in send_together(server, "stuck", *[""] * 4)}
    assert list(map(len, server.repository.batches("stuck"))) == [4, 1, 1, 1, 1]


def test_a_run_of_requests_that_kill_the_worker_leaves_the_model_ready(server):
    deploy(server, "killed")
    ask(server, "killed")
    for _ in range(5):  # So many deaths with no request to blame would make it unavailable.
        assert send(server, "killed", "exit").status == 500
        assert server.ready("killed")
    assert ask(server, "killed", "echo well").result == "well"


@pytest.mark.slow
def test_a_model_that_keeps_crashing_is_unavailable_until_it_recovers(server):
    deploy(server, "flaky", code=on_initialize("(CONTROL_DIR / 'flaky').exists() and os._exit(7)"))
    server.repository.open_gate("flaky")
    send(server, "flaky", "exit")
    refusal = send(server, "flaky")
    assert refusal.status == 503
    assert "Retry-After" in refusal.headers
    assert "exited with status 7 while loading" in refusal.error
    wait_for(lambda: not server.ready("flaky") and not server.ready(), "unreadiness")
    state, reason = index(server, "flaky")["1"]
    assert state == "UNAVAILABLE"
    assert "exited with status 7 while loading" in reason

    (server.repository.control_dir / "flaky").unlink()
    wait_for(server.ready, "recovery")
    assert ask(server, "flaky", "echo back").result == "back"
    assert index(server, "flaky") == {"1": ("READY", "")}


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("segfault()", "the worker was killed by SIGSEGV while loading"),
        ("os._exit(0)", "the worker exited with status 0 while loading"),
        ("fail('no weights')", r"1/model\.py, line \d+: ValueError: no weights"),
    ],
)
def test_a_load_that_dies_or_raises_fails_with_its_cause(server, statement, cause):
    server.repository.add("unloadable", code=on_initialize(statement))
    reply = load(server, "unloadable")
    assert reply.status == 400
    start = "load failed for model 'unloadable': version 1 failed to load"
    assert re.fullmatch(f"{start}: {cause}", reply.error)
    assert send(server, "unloadable").status == 404
    assert server.ready()
    wait_for(lambda: not server.workers(), "the worker to exit")


def test_a_load_that_overruns_is_ended(server):
    server.repository.add("endless", option("load_timeout_ms", 300), on_initialize("hang()"))
    assert "longer than 300 ms (shoal.load_timeout_ms)" in load(server, "endless").error
    wait_for(lambda: not server.workers(), "the worker to exit")


@pytest.mark.parametrize("ending", ["crash", "unload"])
def test_a_workers_children_die_with_it_and_no_sooner(server, ending):
    def sleepers():
        return {one for one in server.descendants() if one.name() == "sleep"}

    deploy(server, "parent")
    deploy(server, "neighbour")
    ask(server, "neighbour", "children")
    neighbours = wait_for(lambda: len(found := sleepers()) == 3 and found, "three children")
    ask(server, "parent", "children")
    children = wait_for(lambda: len(found := sleepers() - neighbours) == 3 and found, "three more")
    if ending == "crash":
        send(server, "parent", "kill")
    else:
        unload(server, "parent")
    wait_until_gone(children)
    wait_for(lambda: not any(child.is_running() for child in children), "the zombies to go")
    assert all(map(alive, neighbours))
