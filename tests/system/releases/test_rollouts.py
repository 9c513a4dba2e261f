"""`shoal rollout` against a real server."""

import pytest

from tests.support.configs import parameter
from tests.support.server import wait_for
from tests.system.releases.deployments import (
    changes,
    command,
    every_mode,
    model,
    pair,
    serving,
    traffic,
    values,
    write,
)

slow = pytest.mark.slow
# A busy test machine must not make a sound release look slow.
QUICKLY = ("--steps=25,50,100", "--step-secs=0", "--max-slowdown=1000")
REPEATABLE = parameter("shoal.retry", "true")


def test_a_sound_release_takes_over_with_the_models_that_are_tied_to_it(tmp_path):
    with serving(write(tmp_path, pair(1))) as server:
        write(tmp_path, pair(2))
        with traffic(server, "chain", "caller", "encode") as answers:
            report = command(server, "rollout", "encode", *QUICKLY)
        assert (report["state"], report["step"], report["new"]["errors"]) == ("completed", 3, 0)
        assert {one["model"] for one in report["releases"]} == {"encode", "decode"}
        assert {answer for name, answer in answers if name != "encode"} == {7}
        assert values(server, "encode", 0) == [200]
        assert command(server, "history", "decode")["history"][0]["action"] == "rollout"
        wait_for(lambda: len(server.workers()) == 3, "the old workers to exit")


@slow
@pytest.mark.parametrize(
    ("body", "init", "reason"),
    [
        ("1 / 0", "pass", "the new release failed"),
        ("os.kill(os.getpid(), 9)", "pass", "the new release"),
        ("time.sleep(0.3)", "pass", "p50 latency"),
        ("pass", "import nowhere", "No module named 'nowhere'"),
    ],
)
def test_a_worse_release_goes_back_by_itself_and_stays_out(tmp_path, body, init, reason):
    with serving(write(tmp_path, model("m"))) as server:
        write(tmp_path, model("m", f"{body}; x = -x", init))
        with traffic(server, "m"):
            report = command(server, "rollout", "m", "--steps=25,100", status=1)
        assert (report["state"], reason in report["reason"]) == ("rolled_back", True)
        assert changes(server, "reload") == {}
        assert [values(server, "m", 1) for _ in range(8)] == [[1]] * 8
        wait_for(lambda: len(server.workers()) == 1, "the new worker to exit")
    with serving(tmp_path) as server:
        assert values(server, "m", 1) == [1]


@slow
@every_mode
def test_the_server_owns_a_rollout_until_a_rollback_ends_it(tmp_path, mode):
    with serving(write(tmp_path, model("m")), mode) as server:
        write(tmp_path, model("m", "x = -x"))
        if mode == "poll":  # A poll deploys it at once. A rollback then keeps it out.
            wait_for(lambda: values(server, "m", 1) == [-1], "the poll")
            changes(server, "rollback", "m")
        command(server, "rollout", "m", "--steps=25,100", "--step-secs=600", "--detach")
        server.wait_for_log("gives the new release 25%")
        assert sorted(values(server, "m", 1) for _ in range(8)) == [[-1]] * 2 + [[1]] * 6
        assert "in a rollout, which goes on" in server.command("reload").stdout
        assert "in progress" in command(server, "rollout", "m", status=1)["error"]
        status = command(server, "status", "--interval-secs=0")
        assert (status["models"][0]["share"], status["rollouts"][0]["percent"]) == (0.75, 25)

        changes(server, "rollback", "m")
        assert [values(server, "m", 1) for _ in range(8)] == [[1]] * 8
        assert "an operator rolled it back" in server.command("rollout", "m", "--watch").stdout


@slow
def test_a_shadow_gets_copies_and_the_report_says_how_its_answers_differ(tmp_path):
    with serving(write(tmp_path, model("m"))) as server:
        write(tmp_path, model("m", "x = x + 3"))
        refusal = command(server, "rollout", "m", "--shadow", status=1)
        assert "not safe to repeat" in refusal["error"]

        write(tmp_path, model("m", "x = x + 3", config=REPEATABLE))
        with traffic(server, "m") as answers:
            report = command(server, "rollout", "m", "--shadow", "--step-secs=0")
        assert {answer for _, answer in answers} == {7}
        assert server.statistics("m")["inference_count"] == len(answers)
        shadow = report["shadow"]
        assert shadow["different"] == shadow["compared"] >= 20
        (output,) = shadow["outputs"]
        assert (output["max_abs_difference"], output["mean_abs_difference"]) == (3, 3)
        assert changes(server, "reload") == {"m": "updated"}


@slow
def test_a_release_with_other_tensors_cannot_be_rolled_out(tmp_path):
    with serving(write(tmp_path, model("m"))) as server:
        write(tmp_path, model("m", rows=2))
        assert "other tensors" in command(server, "rollout", "m", status=1)["reason"]
        assert changes(server, "reload") == {"m": "updated"}


@slow
def test_a_warm_cache_does_not_make_an_equal_release_look_slow(tmp_path):
    cached = "response_cache { enable: true }"
    write(tmp_path, model("m", "time.sleep(0.05)", config=cached))
    with serving(tmp_path, "none", "--cache-config=local,size=1048576") as server:
        for x in range(41):
            values(server, "m", x)
        write(tmp_path, model("m", "time.sleep(0.05)  # Only a comment.", config=cached))
        command(server, "rollout", "m", "--steps=50,100", "--step-secs=3", "--detach")
        server.wait_for_log("gives the new release 50%")
        while "has gone back" not in server.log and "is complete" not in server.log:
            for x in range(41):
                values(server, "m", x)
        assert command(server, "rollout", "m", "--watch")["state"] == "completed"


@slow
def test_a_new_version_has_its_metrics_during_its_rollout(tmp_path):
    with serving(write(tmp_path, model("m"))) as server:
        write(tmp_path, model("m", version=2))
        command(server, "rollout", "m", "--steps=25,100", "--step-secs=600", "--detach")
        server.wait_for_log("gives the new release 25%")
        assert server.metrics()['shoal_traffic_share{model="m",version="2"}'] == 0.25
