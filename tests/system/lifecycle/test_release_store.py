"""A real server's release store: under SIGKILL, on a full disk, and with files left in place."""

import json
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.configs import parameter
from tests.support.server import Server, tensor, wait_for
from tests.support.servers.action_models import load_all
from tests.support.store_rig import MIB, large, link, write

CONFIG = """backend: "python"
input { name: "code" data_type: TYPE_STRING dims: 1 }
output { name: "value" data_type: TYPE_STRING dims: 1 }
"""
CODE = """
import os, sys, numpy, triton_python_backend_utils as pb
weights = os.path.dirname(__file__) + "/weights"
class TritonPythonModel:
    def execute(self, requests):
        value = str(eval(pb.get_input_tensor_by_name(requests[0], "code").as_numpy()[0]))
        return [pb.InferenceResponse([pb.Tensor("value", numpy.array([value], object))])]
"""
READ = "open(weights).read(1)"


def add_model(root, weights, name="m", config=""):
    write(root / name / "config.pbtxt", CONFIG + config)
    write(root / name / "1/model.py", CODE)
    return write(root / name / "1/weights", weights)


def ask(server, code=READ, model="m"):
    """Have the model evaluate `code`, which by default reads the first letter of its weights."""
    return server.infer(model, tensor("code", "BYTES", [1], [code]))


def value(server, code=READ, model="m"):
    return ask(server, code, model).outputs["value"][0]


def succeed(server, *command):
    result = server.command(*command)
    assert result.returncode == 0, result.stdout + result.stderr


def saved(store):
    """Return what the store's history.json says of the model `m`."""
    path = store / "history.json"
    return json.loads(path.read_text())["m"] if path.exists() else {}


def test_a_pinned_model_gives_no_answer_from_changed_files(tmp_path):
    weights = add_model(tmp_path / "models", large("a"))
    with Server(tmp_path / "models", "--release-budget=1MiB") as server:
        assert value(server) == "a"
        assert "the release store has no room for 1/weights" in server.log
        # The change comes in the middle of the request.
        overwrite = f"os.system('printf b 1<> {weights}') or {READ}"
        assert ask(server, overwrite).status != 200
        server.wait_for_log("weights has changed in the repository.*reload the model")
        assert ask(server).status != 200
        succeed(server, "reload")
        assert value(server) == "b"


@pytest.mark.slow
def test_a_models_write_to_a_large_file_reaches_no_other_model(tmp_path):
    for name in "mn":
        add_model(tmp_path / "models", large("a"), name)
    with Server(tmp_path / "models") as server:
        assert value(server, f"open(weights, 'r+').write('b') and {READ}") == "b"
        assert value(server, model="n") == "a"


@pytest.mark.slow
def test_what_a_model_does_above_its_folder_happens_in_the_real_folders(tmp_path):
    root = tmp_path / "models"
    add_model(root, "a")
    up = "os.path.dirname(weights) + '/../../"
    two_up = "__import__('pathlib').Path(pb.get_model_dir()).parents[2]"
    with Server(root) as server:
        value(server, f"open({up}.audit', 'x').write('one')")
        value(server, f"({two_up} / 'logs').mkdir()")
        value(server, f"({two_up} / 'logs/new').write_text('two')")
        value(server, f"os.replace({up}../logs/new', {up}../kept')")
        assert (root / ".audit").read_text() == "one"
        assert (tmp_path / "kept").read_text() == "two"
        assert value(server, f"os.popen('cat ' + {up}../kept').read()") == "two"

        write(tmp_path / "late", "three")
        assert value(server, f"({two_up} / 'late').exists()") == "True"
        write(root / ".later", "")
        assert value(server, f"sorted(os.listdir({up}'))") == "['.audit', '.later', 'm']"
        value(server, f"__import__('shutil').rmtree({two_up} / 'logs')")
        value(server, f"os.remove({up}.audit')")
        assert not (tmp_path / "logs").exists()
        assert sorted(path.name for path in root.iterdir()) == [".later", "m"]

        write(root / "m/1/weights", "b")  # A path that leads back in still reads the release.
        assert value(server, f"open({up}m/1/weights').read()") == "a"
        write(tmp_path / "common/deep/found", "")
        assert value(server, f"({two_up} / 'common/../models/m/1/weights').read_text()") == "a"
        assert value(server, f"[one.name for one in {two_up}.rglob('found')]") == "['found']"
        pickled = "__import__('pickle').loads(__import__('pickle').dumps((open, os.stat)))"
        assert value(server, f"{pickled} == (open, os.stat)") == "True"


def test_every_way_in_which_python_creates_a_file_reaches_the_real_folder(tmp_path):
    # This test cannot share a server: the child's file may reach the repository after its end.
    add_model(tmp_path / "models", "a")
    ways = [
        "open(file=UP + 'keyword.tmp', mode='w')",
        "os.replace(src=UP + 'keyword.tmp', dst=UP + 'keyword')",
        "__import__('bz2').open(UP + 'bz2', 'wb').close()",
        "__import__('io').FileIO(UP + 'raw', 'w')",
        "__import__('sqlite3').connect(UP + 'sqlite').execute('create table t(x)')",
        "__import__('tempfile').NamedTemporaryFile(dir=UP).close()",
    ]
    with Server(tmp_path / "models") as server:
        for code in ways:
            value(server, code.replace("UP", "os.path.dirname(weights) + '/../../'"))
        names = sorted(path.name for path in (tmp_path / "models").iterdir())
        assert names == ["bz2", "keyword", "m", "raw", "sqlite"]
        child = "os.path.dirname(weights) + '/../../child'"
        assert value(server, f"os.system('echo 1 >' + {child}) or open({child}).read(1)") == "1"


def test_models_share_one_unpacked_environment_that_outlives_its_archive(server, tmp_path):
    script = f'#!/bin/sh\nexport HOME_OF_ENV="$0"\nexec {sys.executable} "$@"\n'
    write(tmp_path / "env/bin/python", script).chmod(0o755)
    with tarfile.open(tmp_path / "env.tar", "w") as archive:
        archive.add(tmp_path / "env", "env")
    for name in "mn":
        config = parameter("EXECUTION_ENV_PATH", tmp_path / "env.tar")
        add_model(server.repository.root, "a", name, config)
    load_all(server)
    (home,) = {value(server, "os.environ['HOME_OF_ENV']", name) for name in "mn"}
    write(tmp_path / "env.tar", "ruined")
    ask(server, "os._exit(1)")
    wait_for(lambda: ask(server).status == 200)
    assert value(server, "os.environ['HOME_OF_ENV']") == home


@pytest.mark.slow
def test_sigkill_in_mid_snapshot_loses_nothing_and_leaves_nothing(tmp_path):
    root, store = tmp_path / "models", tmp_path / "store"
    weights = add_model(root, large("a"))
    with Server(root, f"--release-dir={store}") as server:
        write(weights, large("b"))
        succeed(server, "reload")
        wait_for(lambda: len(saved(store).get("entries", ())) == 2)
        objects = set((store / "objects").iterdir())
        with (root / "m/1/huge").open("wb") as file:
            file.truncate(4 << 30)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: any(path.is_file() for path in (store / "tmp").iterdir()))
        server.process.kill()

    (root / "m/1/huge").unlink()
    with Server(root, f"--release-dir={store}") as server:
        assert value(server) == "b"
        assert set((store / "objects").iterdir()) == objects
        # Only the pools of links stay, one for each folder above the model.
        wait_for(lambda: all(path.name.startswith("links-") for path in (store / "tmp").iterdir()))
        assert len(list((store / "run").iterdir())) == 1
        succeed(server, "rollback", "m")
        assert value(server) == "a"
    assert [*(store / "tmp").iterdir(), *(store / "run").iterdir()] == []


@pytest.mark.slow
def test_a_model_that_writes_through_a_link_is_restarted_only_by_a_deployment(tmp_path):
    root, log = tmp_path / "models", write(tmp_path / "data/log", "0")
    table = tmp_path / "data/table"
    weights = add_model(root, "a")
    link(root / "m/1/data", log.parent)
    data = "os.path.dirname(weights) + '/data/"
    with Server(root) as server:
        value(server, f"open({data}table', 'w').write('made')")
        for letter in "bc":  # The second round writes straight to the real file.
            pid = value(server, "os.getpid()")
            for _ in range(2):
                value(server, f"open({data}log', 'a').write('.')")
                succeed(server, "reload")
            assert value(server, "os.getpid()") == pid
            write(weights, letter)
            succeed(server, "reload")
        pid = value(server, "os.getpid()")
        write(table, "deployed")
        succeed(server, "reload")
        assert value(server, "os.getpid()") != pid
    assert {path.name: path.read_text() for path in log.parent.iterdir()} == {
        "log": "0....",
        "table": "deployed",
    }


@pytest.fixture
def small_disk(tmp_path):
    """A 16 MiB file system, mounted in a namespace so that it needs no root.

    Yields its path inside the namespace, its path from outside, and a launcher that puts a server
    inside.
    """
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"mount -t tmpfs -o size=16m,nr_inodes=20k tmpfs {disk} && echo && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-Urm", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline()
        launcher = ["nsenter", f"--target={holder.pid}", "-U", "-m", "--preserve-credentials"]
        yield disk, Path(f"/proc/{holder.pid}/root{disk}"), launcher


def fill(disk):
    """Use up every block and every inode of the disk."""
    (disk / "filler").mkdir()
    with pytest.raises(OSError, match="No space"):
        write(disk / "filler/blocks", bytes(32 * MIB))
    with pytest.raises(OSError, match="No space"):
        for number in range(10**6):
            (disk / f"filler/{number}").touch()


@pytest.mark.slow
def test_a_full_disk_loses_neither_the_history_nor_what_serves(tmp_path, small_disk):
    disk, seen, launcher = small_disk
    root, flags = tmp_path / "models", (f"--release-dir={disk}/store", "--release-budget=1GiB")
    weights = add_model(root, large("a"))
    with Server(root, *flags, launcher=launcher) as server:
        history = wait_for(lambda: saved(seen / "store"))
        fill(seen)
        write(weights, large("b"))
        write(root / "m/1/model.py", CODE + "# Second.")
        assert value(server) == "a"
        succeed(server, "reload")
        write(root / "m/1/model.py", "Only the weights are pinned.")
        assert value(server) == "b"
        assert value(server, "__file__").startswith(str(server.runtime_dir))
        # The old working folder's removal may have made room for the second entry.
        assert saved(seen / "store")["entries"][:1] == history["entries"]
        write(root / "m/1/model.py", CODE + "# Second.")

    with Server(root, *flags, launcher=launcher) as server:
        assert value(server) == "b"
        shutil.rmtree(seen / "filler")
        succeed(server, "rollback", "m")
        assert value(server) == "a"
        wait_for(lambda: saved(seen / "store").get("hold"))
    assert [*(seen / "store/tmp").iterdir(), *(seen / "store/run").iterdir()] == []


@pytest.mark.slow
def test_the_store_leaves_part_of_the_disk_free(tmp_path, small_disk):
    disk, _, launcher = small_disk
    add_model(tmp_path / "models", bytes(31 * MIB // 2))
    flags = (f"--release-dir={disk}/store", "--release-budget=1GiB")
    with Server(tmp_path / "models", *flags, launcher=launcher) as server:
        assert "has no room for 1/weights" in server.log


@pytest.mark.slow
def test_a_store_that_cannot_be_used_stops_the_server_with_its_reason(tmp_path):
    add_model(tmp_path / "models", "a")
    write(tmp_path / "store/FORMAT", "2\n")
    with closing(Server(tmp_path / "models", f"--release-dir={tmp_path}/store")) as server:
        assert server.process.wait() != 0
        assert "has format 2" in server.log
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_rollback_outlasts_a_link_swap_and_a_restart_on_other_ports(tmp_path):
    for name in "ab":
        add_model(tmp_path / name, large(name))
    link(tmp_path / "current", "a")
    with Server(tmp_path / "current") as server:
        link(tmp_path / "current", "b")
        succeed(server, "reload")
        shutil.rmtree(tmp_path / "a")
        succeed(server, "rollback", "m")
    with Server(tmp_path / "current") as server:
        assert value(server) == "a"
