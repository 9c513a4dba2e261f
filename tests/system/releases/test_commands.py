"""The operator's commands against a real server: reload, load, unload, history and rollback."""

import json
import shutil

import pytest

from tests.support.server import wait_for
from tests.system.releases.deployments import (
    canary,
    changes,
    command,
    ensemble,
    every_mode,
    model,
    pair,
    send,
    serving,
    traffic,
    values,
    versions,
    write,
)

slow = pytest.mark.slow


@every_mode
@pytest.mark.slow
def test_a_rollback_takes_tied_models_along_and_lasts_until_the_files_change(tmp_path, mode):
    root = write(tmp_path / "models", pair(1) | model("other"))
    with serving(root, mode) as server:
        write(root, pair(2) | model("other", "x = -x"))
        changes(server, "reload")
        with traffic(server, "chain", "caller") as answers:
            assert changes(server, "rollback", "decode") == {
                "decode": "updated",
                "encode": "updated",
            }
        assert {answer for _, answer in answers} == {7}
        assert (values(server, "encode", 0), values(server, "other", 1)) == ([100], [-1])
        assert "until its files change" in server.command("reload").stdout
    with serving(root, mode) as server:
        assert (values(server, "encode", 0), values(server, "chain", 7)) == ([100], [7])
        write(root, model("decode", "x = x - 200  # Fixed."))
        changes(server, "reload")
        assert (values(server, "encode", 0), values(server, "chain", 7)) == ([200], [7])


@slow
@pytest.mark.parametrize("mode", ["none", "poll"])
def test_a_rollback_brings_back_a_step_that_has_left_the_repository(tmp_path, mode):
    root = write(tmp_path / "models", model("old", "x = x + 1") | ensemble("e", "old"))
    with serving(root, mode) as server:
        write(root, model("new", "x = x + 2") | ensemble("e", "new"))
        shutil.rmtree(root / "old")
        changes(server, "reload")
        assert (values(server, "e", 0), send(server, "old", 0).status) == ([2], 404)
        assert changes(server, "rollback", "e") == {"e": "updated", "old": "loaded"}
        assert changes(server, "reload") == {}
    with serving(root, mode) as server:
        assert values(server, "e", 0) == [1]


@slow
def test_history_lists_releases_that_a_rollback_can_name(tmp_path):
    with serving(write(tmp_path, model("m", "x = x * 1"))) as server:
        assert "no earlier release" in command(server, "rollback", "m", status=1)["error"]
        for factor in (2, 3):
            write(tmp_path, model("m", f"x = x * {factor}"))
            changes(server, "reload", "m/")
        third, _, first = (one["release"] for one in command(server, "history", "m")["history"])
        assert versions(server)["m/1"]["release"] == third
        for factor in (2, 1):
            changes(server, "rollback", "m")
            assert values(server, "m", 1) == [factor]
        report = command(server, "history", "m")
        assert (report["release"], report["held"]) == (first, True)
        assert [one["rolled_back"] for one in report["history"]] == [False, True, True, True, False]
        assert all(one["stored"] for one in report["history"])
        assert f"rolled back to release {first}" in server.command("status").stdout

        changes(server, "rollback", "m", "--to", third[:6])
        assert (values(server, "m", 1), command(server, "history", "m")["held"]) == ([3], False)
        assert "serving" in server.command("history", "m").stdout


@slow
def test_commands_name_models_and_say_what_is_wrong(tmp_path):
    write(tmp_path, model("a") | model("b") | ensemble("e", "b"))
    with serving(tmp_path, "none", "--model-control-mode=explicit") as server:
        assert changes(server, "load", "a", "e") == dict.fromkeys("abe", "loaded")
        write(tmp_path, model("a", "x = -x") | model("b", "x = -x"))
        assert changes(server, "reload", "a") == {"a": "updated"}
        assert values(server, "b", 1) == [1]
        assert changes(server, "unload", "e", "--dependents") == dict.fromkeys("be", "unloaded")
        assert changes(server, "unload", "typo", status=1) == {"typo": "failed"}
        for words, cause in (
            (("reload", "b"), "use `shoal load`"),
            (("reload", "typo"), "not in the repository"),
            (("load", "typo"), "not in the repository"),
            (("history", "typo"), "has no history"),
            (("rollback", "a", "--to=zz"), "no release called 'zz'"),
            (("rollout", "a"), "no new release"),
            (("rollout", "b"), "is not serving"),
            (("rollout", "a", "--watch"), "has no rollout"),
            (("rollout", "a", "--steps=50,5,100"), "rising whole percentages"),
            (("rollout", "a", "--steps=5,25"), "must be 100"),
        ):
            assert cause in command(server, *words, status=1)["error"]


@slow
def test_a_failing_canary_loses_its_traffic_and_removing_its_folder_ends_it(tmp_path):
    shares = canary("1=50,2=50")
    write(tmp_path, model("m", config=shares) | model("m", "1 / 0", config=shares, version=2))
    with serving(tmp_path) as server:
        assert [one["share"] for one in versions(server).values()] == [0.5, 0.5]
        with traffic(server, "m"):
            server.wait_for_log("version 2 is a canary that loses its traffic")
        stable, failing = versions(server).values()
        assert (stable["share"], failing["share"]) == (1, 0)
        assert "while version 1 answered" in failing["demotion"]
        assert "m/2 has lost its traffic" in server.command("status").stdout
        assert server.metrics()['shoal_canary_demoted{model="m",version="2"}'] == 1
        assert [values(server, "m", 1) for _ in range(4)] == [[1]] * 4

        shutil.rmtree(tmp_path / "m/2")
        assert changes(server, "reload") == {"m": "updated"}
        wait_for(lambda: list(versions(server)) == ["m/1"], "version 2 to go")


@slow
def test_a_failing_canary_loses_its_traffic_though_a_cache_answers_for_its_peer(tmp_path):
    split = canary("1=50,2=50")
    files = model("m", config=split) | model("m", "1 / 0", config=split, version=2)
    write(tmp_path, files | ensemble("e", "m", config="response_cache { enable: true }"))
    with serving(tmp_path, "none", "--cache-config=local,size=1048576") as server:
        wait_for(lambda: all(send(server, "e", 1).status == 200 for _ in range(50)), "the demotion")
        assert "loses its traffic" in server.log


@slow
def test_a_rollback_from_a_load_with_a_config_lasts_through_a_restart(tmp_path):
    tensors = [{"name": name, "data_type": "TYPE_INT32", "dims": [1]} for name in "xy"]
    config = {"backend": "python", "max_batch_size": 8, "input": tensors[:1], "output": tensors[1:]}
    with serving(write(tmp_path, model("m")), "explicit") as server:
        write(tmp_path, model("m", "x = -x"))
        server.post("/v2/repository/models/m/load", {"parameters": {"config": json.dumps(config)}})
        assert values(server, "m", 1) == [-1]
        assert server.command("rollback", "m", "--to=").returncode == 2
        assert changes(server, "rollback", "m") == {"m": "updated"}
        assert changes(server, "reload") == {}
    with serving(tmp_path, "explicit") as server:
        assert values(server, "m", 1) == [1]
