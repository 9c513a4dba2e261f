"""Reloading under traffic: a slow or broken update never disturbs the version that serves."""

import re
import signal
from collections import Counter

import numpy as np
import psutil

from tests.support.server import Server, in_thread, wait_for
from tests.support.servers.action_models import (
    ALL_VERSIONS,
    SECOND_REVISION,
    ask,
    deploy,
    index,
    instances,
    load,
    on_initialize,
    option,
    report,
    send,
    start_action,
    steady_calls,
    wait_until_queued,
)

STOP_FIRST = option("reload", "stop_first")


def reload_by_sighup(server):
    """Send SIGHUP, and return the log's summary of the reload."""

    def summaries():
        return re.findall(r"the reload (?:has finished|failed): (.*)", server.log)

    count = len(summaries())
    server.process.send_signal(signal.SIGHUP)
    return wait_for(lambda: summaries()[count:], "the reload")[0]


def rows(output):
    """Return the words of each model's row in the table that `shoal reload` prints."""
    return [line.split() for line in output.splitlines() if " python " in line]


def test_sighup_loads_updates_and_unloads_and_leaves_the_rest_alone(repository):
    with Server(repository.add("same").add("changed").add("removed")) as server:
        same = ask(server, "same").pid
        repository.add("added").write_code("changed", SECOND_REVISION)
        repository.remove("removed")
        with steady_calls(server, "changed") as reports:
            assert reload_by_sighup(server) == "1 loaded, 1 updated, 1 unchanged, 1 unloaded"
        revisions = [one.revision for one in reports]
        assert revisions == sorted(revisions)
        assert (revisions[0], ask(server, "changed").revision) == ("first", "second")
        assert ask(server, "same").pid == same
        assert ask(server, "added").model == "added"
        assert send(server, "removed").status == 404
        wait_for(lambda: repository.journal("removed", "finalize"), "finalize")
        wait_for(lambda: len(server.workers()) == 3, "the old workers to exit")

        refusal = load(server, "same")
        assert refusal.status == 503
        assert "--model-control-mode=explicit" in refusal.error

        repository.root.rename(repository.control_dir / "unmounted")
        assert "cannot read the model repository" in reload_by_sighup(server)
        assert server.command("reload").returncode == 1
        assert ask(server, "same").pid == same


def test_sighup_in_poll_mode_does_not_wait_for_the_next_poll(repository):
    with Server(repository, "--model-control-mode=poll", "--repository-poll-secs=3600") as server:
        repository.add("new")
        assert reload_by_sighup(server) == "1 loaded"
        assert ask(server, "new").model == "new"


def test_sighup_in_explicit_mode_reloads_only_what_is_loaded(server):
    deploy(server, "loaded")
    server.repository.add("unloaded").write_code("loaded", SECOND_REVISION)
    assert reload_by_sighup(server) == "1 updated"
    assert ask(server, "loaded").revision == "second"
    assert send(server, "unloaded").status == 404


def test_polling_serves_the_old_code_through_a_syntax_error_and_loads_the_fix(repository):
    flags = "--model-control-mode=poll", "--repository-poll-secs=0.1"
    with Server(repository.add("m"), *flags) as server:
        with steady_calls(server, "m") as reports:
            repository.write("m/1/model.py", "import os\ndef (:\n")
            server.wait_for_log(r"cannot load model 'm' version 1: 1/model\.py, line 2: SyntaxErr")
        assert len({one.pid for one in reports}) == 1
        with steady_calls(server, "m"):
            repository.write_code("m", SECOND_REVISION)
            repository.add("another")
            wait_for(lambda: server.ready("another"), "the new model")
            wait_for(lambda: ask(server, "m").revision == "second", "the fixed code")
        repository.remove("another")
        wait_for(lambda: send(server, "another").status == 404, "the removal")


def test_shoal_reload_reports_each_model_and_fails_if_one_did(server):
    for model in ("idle", "newer", "bad_code", "bad_config"):
        deploy(server, model)
    server.repository.write_code("newer", "", version=2)
    result = server.command("reload")
    assert result.returncode == 0
    assert rows(result.stdout)[2:] == [
        ["idle", "1", "python", "1", "unchanged"],
        ["newer", "2", "python", "1", "updated"],
    ]
    assert ask(server, "newer").version == 2

    pids = [ask(server, model).pid for model in ("bad_code", "bad_config")]
    server.repository.write_code("bad_code", on_initialize("fail('no weights')"))
    server.repository.configure("bad_config", "max_bach_size: 1")
    result = server.command("reload")
    assert result.returncode == 1
    assert [row[-1] for row in rows(result.stdout)] == ["failed"] * 2 + ["unchanged"] * 2
    assert "ValueError: no weights" in result.stdout
    assert "bad_config/config.pbtxt:4:1" in result.stdout
    assert [ask(server, model).pid for model in ("bad_code", "bad_config")] == pids
    assert server.ready()


def test_shoal_reload_gives_up_waiting_but_the_reload_goes_on(server):
    deploy(server, "slow")
    server.repository.write_code("slow", on_initialize("wait_at('slow')"), version=2)
    result = server.command("reload", "--wait-secs=0.1")
    assert result.returncode == 1
    assert "has not finished after 0.1 s (--wait-secs)" in result.stderr
    server.repository.open_gate("slow")
    wait_for(lambda: ask(server, "slow").version == 2, "the new version")


def test_a_slow_new_version_disturbs_none_that_stays(server):
    deploy(server, "latest", "version_policy { latest { num_versions: 2 } }", versions=(1, 2))
    server.repository.write_code("latest", on_initialize("wait_at('third')"), version=3)
    with steady_calls(server, "latest/versions/2") as reports:
        loading = in_thread(load, server, "latest")
        wait_for(lambda: len(server.repository.pids("latest")) == 3, "version 3 to begin")
        assert index(server, "latest")["3"] == ("LOADING", "")
        assert ask(server, "latest/versions/1").version == 1
        assert ask(server, "latest").version == 2
        server.repository.open_gate("third")
        assert loading.result().status == 200
    assert len({one.pid for one in reports}) == 1
    assert ask(server, "latest").version == 3
    assert send(server, "latest/versions/1").status == 404


def test_the_old_generation_finishes_its_requests_before_it_finalizes(server):
    deploy(server, "busy")
    held = start_action(server, server.repository, "busy", "wait busy")
    server.repository.write_code("busy", SECOND_REVISION)
    assert load(server, "busy").status == 200
    assert ask(server, "busy").revision == "second"
    assert not server.repository.journal("busy", "finalize")
    server.repository.open_gate("busy")
    assert report(held.result()).revision == "first"
    (note,) = wait_for(lambda: server.repository.journal("busy", "finalize"), "finalize")
    assert note.revision == "first"


def test_a_change_of_instance_count_only_adds_or_removes_workers(server):
    def rescale(count):
        server.repository.configure("scaled", instances(count))
        assert load(server, "scaled").status == 200
        wait_for(lambda: len(server.repository.pids("scaled")) == count, f"{count} workers")
        return server.repository.pids("scaled")

    deploy(server, "scaled")
    one = server.repository.pids("scaled")
    with steady_calls(server, "scaled"):
        three = rescale(3)
        two = rescale(2)
    assert one < two < three
    assert server.get("/v2/models/scaled/config").json["instance_group"][0]["count"] == 2


def test_stop_first_never_runs_both_generations_and_requests_wait(server):
    deploy(server, "huge", STOP_FIRST)
    old = ask(server, "huge").pid
    alone = f"assert not Path('/proc/{old}').exists()\n"
    server.repository.write_code("huge", alone + on_initialize("wait_at('huge')") + SECOND_REVISION)
    loading = in_thread(load, server, "huge")
    wait_for(lambda: server.repository.pids("huge") - {old} or loading.done(), "the new worker")
    assert not psutil.pid_exists(old)
    waiting = in_thread(ask, server, "huge")
    wait_until_queued(server, "huge", 1)
    server.repository.open_gate("huge")
    assert loading.result().status == 200
    assert waiting.result().revision == "second"


def test_stop_first_brings_the_old_version_back_if_the_new_one_is_broken(server):
    deploy(server, "fallback", STOP_FIRST)
    server.repository.write_code("fallback", on_initialize("fail('broken')"), version=2)
    with steady_calls(server, "fallback") as reports:
        assert "ValueError: broken" in load(server, "fallback").error
    assert {one.version for one in reports} == {1}


def test_a_canarys_share_changes_without_a_restart(server):
    def shares():
        return Counter(ask(server, "canary").version for _ in range(20))

    deploy(server, "canary", ALL_VERSIONS + option("traffic", "1=90,2=10"), versions=(1, 2))
    pids = server.repository.pids("canary")
    assert shares() == {1: 18, 2: 2}
    server.repository.configure("canary", ALL_VERSIONS + option("traffic", "1=25,2=75"))
    assert reload_by_sighup(server) == "1 updated"
    assert shares() == {1: 5, 2: 15}
    assert {ask(server, "canary/versions/1").version for _ in range(4)} == {1}
    assert server.repository.pids("canary") == pids


def sample(name, action, numbers, extra="batch_size: 1"):
    """Return the config.pbtxt text of a warm-up sample, given the source of each input's data."""
    return f"""model_warmup {{ name: "{name}" {extra}
    inputs {{ key: "action" value {{ data_type: TYPE_STRING dims: 1 {action} }} }}
    inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: 3 {numbers} }} }} }}\n"""


NUMBERS = 'input { name: "x" data_type: TYPE_FP32 dims: 3 optional: true }\n'
NOTE_NUMBERS = """
execute = TritonPythonModel.execute
def noting(self, requests):
    if x := pb_utils.get_input_tensor_by_name(requests[0], "x"):
        self.note("numbers", x=x.as_numpy().tolist(), requests=len(requests))
    return execute(self, requests)
TritonPythonModel.execute = noting
"""


def framed(text):
    """Return a string as one element of a BYTES tensor."""
    return len(text).to_bytes(4, "little") + text.encode()


def test_every_instance_runs_every_warm_up_before_it_takes_traffic(server):
    repository, zeros = server.repository, "zero_data: true"
    repository.write("warm/warmup/action", framed("wait warm"))
    repository.write("warm/warmup/x", np.float32([1, 2, 3]).tobytes())
    config = NUMBERS + instances(2) + sample("zero", zeros, zeros, "batch_size: 3 count: 2")
    config += sample("random", zeros, "random_data: true")
    config += sample("file", 'input_data_file: "action"', 'input_data_file: "x"')
    repository.add("warm", config, NOTE_NUMBERS)
    loading = in_thread(load, server, "warm")
    wait_for(lambda: repository.batches("warm").count(["wait warm"]) == 2, "the last warm-ups")
    assert send(server, "warm").status == 503
    repository.open_gate("warm")
    assert loading.result().status == 200

    send(server, "warm", "exit")  # A replacement is warmed too.
    wait_for(lambda: repository.batches("warm").count(["wait warm"]) == 3, "the replacement")
    for started in repository.journal("warm", "initialize"):
        notes = [one for one in repository.journal("warm", "numbers") if one.pid == started.pid]
        assert [one.requests for one in notes] == [3, 3, 1, 1]
        zero, again, random, file = (one.x for one in notes)
        assert (zero, again, file) == ([[0, 0, 0]], [[0, 0, 0]], [[1, 2, 3]])
        assert len(set(random[0])) == 3


def test_a_warm_up_that_fails_fails_the_load(server):
    config = NUMBERS + sample("trial", 'input_data_file: "action"', "zero_data: true")
    server.repository.add("cold", config)
    assert "warm-up file missing: warmup/action" in load(server, "cold").error
    server.repository.write("cold/warmup/action", framed("raise too cold"))
    assert "warm-up 'trial' failed: ValueError: too cold" in load(server, "cold").error
