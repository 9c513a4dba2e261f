"""A worker that dies costs one request. With field reports 1 (a model exits) and 15 (a bad row)."""

import re

import psutil
import pytest

from tests.support.server import alive, wait_for
from tests.support.servers.probes import (
    FOURS,
    ask,
    deploy,
    index,
    later,
    load,
    on_initialize,
    option,
    report,
    running_order,
    send,
    shared_server,
    together,
    unload,
    wait_until_gone,
    wait_until_queued,
)

running, server = shared_server()


def test_a_death_fails_its_own_request_and_nothing_else(server):
    deploy(server, "mortal")
    deploy(server, "bystander")
    bystander = ask(server, "bystander").pid
    deaths = {
        "exit": "exited with status 13",
        "segfault": "was killed by SIGSEGV",
        "kill": "was killed by SIGKILL",
    }
    for order, cause in deaths.items():
        victim = ask(server, "mortal").pid
        reply = send(server, "mortal", order, id=f"id of {order}")
        assert (reply.status, reply.error) == (
            500,
            f"the worker of model 'mortal' version 1 {cause}",
        )
        assert not psutil.pid_exists(victim)  # Not even as a zombie.
        assert server.ready()
        server.wait_for_log(f"model 'mortal' version 1: the worker {cause}; .*'id of {order}'")
    assert ask(server, "mortal", "echo alive").result == "alive"
    assert ask(server, "bystander").pid == bystander
    server.wait_for_log(r"stack of worker mortal_0/1:\n(    .*\n)*.*line \d+ in segfault")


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
    for order in ("fork echo", "fork raise"):
        assert ask(server, "forking", order).result == "parent"
    assert ask(server, "forking").pid == worker


def test_queued_requests_wait_for_the_replacement(server):
    deploy(server, "queued")
    victim = ask(server, "queued").pid
    doomed = running_order(server, server.repository, "queued", "hang")
    waiting = [later(ask, server, "queued", f"echo {number}") for number in range(3)]
    wait_until_queued(server, "queued", 3)
    psutil.Process(victim).kill()
    assert doomed.result().status == 500
    assert [future.result().result for future in waiting] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("poison", "cause"), [("segfault", "SIGSEGV"), ("index 3", "IndexError: list index out of")]
)
def test_only_the_culprit_of_a_batch_fails(server, poison, cause):
    model = poison.split()[0]
    deploy(server, model, FOURS + option("retry", "true"))
    *innocent, culprit = together(server, model, "index 0", "index 1", "index 2", poison)
    assert [report(reply).result for reply in innocent] == [10, 11, 12]
    assert culprit.status == 500
    assert cause in culprit.error
    assert list(map(len, server.repository.batches(model))) == [4, 1, 1, 1, 1]


def test_a_lone_request_is_not_run_again(server):
    deploy(server, "lone")
    assert send(server, "lone", "raise once").error == "ValueError: once"
    ask(server, "lone")
    assert server.repository.batches("lone") == [["raise once"], [""]]


@pytest.mark.parametrize("poison", ["raise no", "exit"])
def test_by_default_a_batch_fails_whole_and_runs_once_and_then_requests_run_singly(server, poison):
    model = f"effects_{poison.split()[0]}"
    deploy(server, model, FOURS)
    for statuses in ([500] * 4, [200, 200, 200, 500]):
        assert [reply.status for reply in together(server, model, "", "", "", poison)] == statuses
    assert list(map(len, server.repository.batches(model))) == [4, 1, 1, 1, 1]


def test_a_batch_that_overruns_fails_whole_and_its_stack_is_logged(server):
    deploy(server, "stuck", FOURS + option("execution_timeout_ms", 500))
    (victim,) = server.repository.pids("stuck")
    for reply in together(server, "stuck", "", "", "", "hang"):
        assert reply.status == 500
        assert "longer than 500 ms (shoal.execution_timeout_ms)" in reply.error
    server.wait_for_log(r'stuck/1/model\.py", line \d+ in hang')
    assert victim not in {report(reply).pid for reply in together(server, "stuck", *[""] * 4)}
    assert list(map(len, server.repository.batches("stuck"))) == [4, 1, 1, 1, 1]


def test_a_run_of_poison_requests_leaves_the_model_ready(server):
    deploy(server, "poisoned")
    ask(server, "poisoned")
    for _ in range(5):  # More than it takes to bench a worker that dies unprovoked.
        assert send(server, "poisoned", "exit").status == 500
        assert server.ready("poisoned")
    assert ask(server, "poisoned", "echo well").result == "well"


@pytest.mark.slow
def test_a_model_that_keeps_crashing_is_unavailable_until_it_recovers(server):
    deploy(server, "flaky", code=on_initialize("(DESK / 'flaky').exists() and os._exit(7)"))
    server.repository.open("flaky")
    send(server, "flaky", "exit")
    refusal = send(server, "flaky")
    assert refusal.status == 503
    assert "Retry-After" in refusal.headers
    assert "exited with status 7 while loading" in refusal.error
    wait_for(lambda: not server.ready("flaky") and not server.ready(), "unreadiness")
    state, reason = index(server, "flaky")["1"]
    assert state == "UNAVAILABLE"
    assert "exited with status 7 while loading" in reason

    (server.repository.desk / "flaky").unlink()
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
    server.repository.add("stillborn", code=on_initialize(statement))
    reply = load(server, "stillborn")
    assert reply.status == 400
    start = "load failed for model 'stillborn': version 1 failed to load"
    assert re.fullmatch(f"{start}: {cause}", reply.error)
    assert send(server, "stillborn").status == 404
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
