"""What runs is what was loaded, whatever happens to the repository's files."""

import os
import shutil

import numpy as np
import onnx
import pytest

from tests.support.backends import onnx_model
from tests.support.configs import parameter
from tests.support.llm_engines import FakeEngines, generate
from tests.support.server import Server, wait_for
from tests.system.releases.deployments import (
    CRASH,
    STOP_FIRST,
    changes,
    every_mode,
    model,
    send,
    serving,
    values,
    write,
)

pytestmark = pytest.mark.slow


@every_mode
def test_a_replacement_never_runs_code_that_a_reload_refused(tmp_path, mode):
    with serving(write(tmp_path, model("m", "x = x * 2")), mode) as server:
        write(tmp_path, model("m", "x = x * 3", config="dynamic_batchin {}"))
        assert changes(server, "reload", status=1) == {"m": "failed"}
        send(server, "m", CRASH)
        assert values(server, "m", 1) == [2]


def test_a_model_that_wakes_runs_what_it_ran_before_it_slept(tmp_path):
    idle = parameter("shoal.idle_unload_secs", "0.1")
    with serving(write(tmp_path, model("m", "x = x * 2", config=idle))) as server:
        wait_for(lambda: not server.workers(), "the worker to stop")
        shutil.rmtree(tmp_path / "m")
        assert values(server, "m", 1) == [2]


@pytest.mark.parametrize("mode", ["none", "explicit"])
def test_a_swapped_link_changes_nothing_until_a_reload_and_then_only_what_differs(tmp_path, mode):
    for name, factor in (("r1", 2), ("r2", 3)):
        files = model("m", "import helper; x = x * helper.K") | {"m/1/helper.py": f"K = {factor}"}
        write(tmp_path / name, files | model("same", "x = x * 0 + os.getpid()"))
    (tmp_path / "current").symlink_to("r1")
    with serving(tmp_path / "current", mode) as server:
        pid = values(server, "same", 1)
        (tmp_path / "next").symlink_to("r2")
        (tmp_path / "next").rename(tmp_path / "current")
        shutil.rmtree(tmp_path / "r1")
        assert values(server, "m", 1) == [2]
        assert changes(server, "reload") == {"m": "updated"}
        assert (values(server, "m", 1), values(server, "same", 1)) == ([3], pid)


@pytest.mark.parametrize("size", [1 << 16, 1 << 19])
def test_weights_that_are_overwritten_under_a_worker_change_no_answer(tmp_path, size):
    network = onnx_model(f"g (int32[1, 1] x) => (int32[1, {size}] y) {{ y = Mul(x, w) }}")
    network.graph.initializer.append(onnx.numpy_helper.from_array(np.full(size, 2, np.int32), "w"))
    (folder := tmp_path / "m/1").mkdir(parents=True)
    onnx.save(network, folder / "model.onnx", save_as_external_data=True, location="weights")
    with serving(tmp_path) as server:
        for content in (np.full(size, 3, np.int32).tobytes(), b""):
            (folder / "weights").write_bytes(content)
            assert set(values(server, "m", 1)) == {2}


@every_mode
def test_new_bytes_with_the_old_size_and_time_are_loaded(tmp_path, mode):
    def deploy(factor):
        write(tmp_path, {"m/1/k": factor})
        os.utime(tmp_path / "m/1/k", (1, 1))

    write(tmp_path, model("m", "x = x * self.k", "self.k = int(open(HERE + '/k').read())"))
    deploy("2")
    with serving(tmp_path, mode) as server:
        deploy("3")
        if mode == "poll":
            wait_for(lambda: values(server, "m", 1) == [3], "the poll")
        else:
            assert changes(server, "load" if mode == "explicit" else "reload", "m") == {
                "m": "updated"
            }
        assert values(server, "m", 1) == [3]


@every_mode
def test_stop_first_comes_back_from_a_broken_update_in_place(tmp_path, mode):
    with serving(write(tmp_path, model("m", config=STOP_FIRST)), mode) as server:
        write(tmp_path, {"m/1/model.py": "oops oops"})
        assert changes(server, "reload", status=1) == {"m": "failed"}
        assert values(server, "m", 1) == [1]


def test_a_model_that_writes_a_log_disturbs_neither_polling_nor_the_repository(tmp_path):
    def release(factor):
        init = "self.log = args['model_repository'] + '/requests.log'"
        return model("m", f"open(self.log, 'a').write('.'); x = x * {factor}", init, version=factor)

    with serving(write(tmp_path, release(1)), "poll") as server:
        values(server, "m", 1)
        write(tmp_path, release(2))
        wait_for(lambda: values(server, "m", 1) == [2], "version 2")
        assert not (tmp_path / "m/requests.log").exists()


def test_a_dropped_mount_unloads_nothing_and_polling_goes_on_when_it_is_back(tmp_path):
    root = write(tmp_path / "models", model("m"))
    with serving(root, "poll") as server:
        root.rename(tmp_path / "away")
        server.wait_for_log("cannot read the model repository")
        root.mkdir()
        server.wait_for_log("it has no models, so none is unloaded")
        send(server, "m", CRASH)
        assert values(server, "m", 1) == [1]
        write(tmp_path / "away", model("m", "x = x * 2")).rename(root)
        wait_for(lambda: values(server, "m", 1) == [2], "the change")


def test_polling_tries_a_failed_load_again(tmp_path):
    root = write(tmp_path / "models", model("m"))
    with serving(root, "poll") as server:
        write(root, model("m", "x = x * 2", f"open('{tmp_path}/licence')"))
        server.wait_for_log("cannot load model 'm'")
        (tmp_path / "licence").touch()
        wait_for(lambda: values(server, "m", 1) == [2], "another try")


@pytest.mark.parametrize("backend", ["vllm", "tensorrtllm", "transformers"])
def test_an_engine_is_replaced_from_the_files_that_were_loaded(tmp_path, backend):
    engines = FakeEngines(tmp_path)
    folder = engines.add("m", backend)
    with Server(engines.repository, env=engines.env) as server:
        first = generate(server, "m", "a b").json
        shutil.rmtree(folder)
        (worker,) = server.workers()
        worker.kill()
        wait_for(lambda: len(engines.noted("started")) == 2, "another engine")
        assert generate(server, "m", "a b").json == first
