"""Stray folders, the repository API as Triton's clients use it, and models that write files."""

import json
import shutil

import pytest

from tests.support.server import in_thread, wait_for
from tests.system.releases.deployments import MODES, changes, model, pair, serving, values, write

pytestmark = pytest.mark.slow

STRAYS = {"lost+found/12/a": "", "__pycache__/a.pyc": "", "@eaDir/m/a": "", "notes/README": ""}


def control(server, action, name, **parameters):
    return server.post(f"/v2/repository/models/{name}/{action}", {"parameters": parameters})


@pytest.mark.parametrize("mode", MODES)
def test_stray_folders_are_skipped_with_one_notice(tmp_path, mode):
    write(tmp_path, model("m") | STRAYS)
    (tmp_path / "lost+found").chmod(0)
    with serving(tmp_path, mode) as server:
        assert changes(server, "reload") == {}
        assert [one["name"] for one in server.post("/v2/repository/index").json] == ["m"]
        assert [server.log.count(f"/{name.split('/')[0]}'") for name in STRAYS] == [1] * 4

        shutil.rmtree(tmp_path / "m/1")  # As a lost mount would leave it.
        (tmp_path / "m/config.pbtxt").unlink()
        assert changes(server, "reload", status=1) == {"m": "failed"}
        assert (values(server, "m", 1), server.ready()) == ([1], True)
    (tmp_path / "lost+found").chmod(0o700)


def test_the_repository_api_behaves_as_tritons(tmp_path):
    gate = tmp_path / "gate"
    root = write(tmp_path / "models", model("m", init=f"wait_at('{gate}')"))
    (root / "empty").mkdir()
    with serving(root, "none", "--model-control-mode=explicit") as server:
        loading = in_thread(control, server, "load", "m")
        wait_for(gate.with_suffix(".reached").exists, "the load to begin")
        unloading = in_thread(control, server, "unload", "m")
        assert server.post("/v2/repository/index").json[0]["state"] == "LOADING"
        gate.touch()
        assert (loading.result().status, unloading.result().status) == (200, 200)
        assert not server.ready("m")

        config = {"backend": "python", "max_batch_size": 7}
        for side, name in (("input", "x"), ("output", "y")):
            config[side] = [{"name": name, "data_type": "TYPE_INT32", "dims": [1]}]
        for parameters, rows in (({"config": json.dumps(config)}, 7), ({}, 4)):
            assert control(server, "load", "m", **parameters).status == 200
            assert server.get("/v2/models/m/config").json["max_batch_size"] == rows

        assert "failed to load 'empty'" in control(server, "load", "empty").error
        config["input"][0]["name"], config["output"][0]["name"] = "INPUT0", "OUTPUT0"
        identity = json.dumps(config | {"backend": "identity"})
        assert control(server, "load", "empty", config=identity).status == 200


def test_reloading_one_step_splits_no_change(tmp_path):
    with serving(write(tmp_path, pair(1))) as server:
        write(tmp_path, pair(2))
        assert changes(server, "reload", "encode") == {"encode": "updated", "decode": "updated"}
        assert values(server, "chain", 7) == values(server, "caller", 7) == [7]


def test_a_child_programs_writes_arrive_and_cause_no_reload(tmp_path):
    body = "os.system(f'cd {HERE}/..; echo {x.item()} | tee -a ../beside >> logs/requests')"
    root = write(tmp_path / "models", model("m", body + "; x = x * 0 + os.getpid()"))
    (tmp_path / "logs").mkdir()
    (root / "m/logs").symlink_to(tmp_path / "logs")
    files = root / "beside", tmp_path / "logs/requests"
    with serving(root) as server:
        worker = values(server, "m", 1)
        wait_for(lambda: all(path.exists() for path in files), "the files")
        assert changes(server, "reload") == {}
        assert values(server, "m", 2) == worker
        server.process.terminate()
        server.process.wait()
    assert [path.read_text() for path in files] == ["1\n2\n"] * 2
