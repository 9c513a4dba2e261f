import os
import threading

import pytest
from msgspec.structs import replace

from shoal.workers.backends.onnx.engine_cache import EngineCache, engine_folder
from tests.support.backends import write_model
from tests.support.gpu.backends import A100, gpu_context


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "engines" / "m" / "1-key"


def contents(cache):
    return {path.name: path.read_text() for path in cache.path.iterdir()}


def loaded(folder, **built):
    cache = EngineCache(folder)
    with cache.loading():
        for name, text in built.items():
            (cache.path / name).write_text(text)
    return cache


def test_the_key_holds_all_that_an_engine_depends_on_and_no_more(tmp_path):
    def key(files=None, build=None, version=1, **device):
        files = {"1/model.onnx": "graph", "1/weights": "w"} | (files or {})
        model = write_model(tmp_path / "m", "", files)
        context = gpu_context(model, replace(A100, **device), version=version)
        return engine_folder(context, model / "1/model.onnx", build or {"tensorrt": 101600})

    assert key() == key(uuid="GPU-1", index=1)
    others = [
        key({"1/model.onnx": "other"}),
        key({"1/weights": "x"}),
        key(build={"tensorrt": 101700}),
        key(version=2),
        key(name="NVIDIA A30"),
        key(capability="9.0"),
        key(profile="1g.10gb"),
    ]
    assert len({key(), *others}) == len(others) + 1


def test_a_second_worker_waits_for_the_first_to_build(folder):
    second, seen = EngineCache(folder), []

    def load_second():
        with second.loading():
            seen.append(contents(second))

    first, thread = EngineCache(folder), threading.Thread(target=load_second)
    with first.loading():
        thread.start()
        (first.path / "engine").write_text("built")
    thread.join()
    assert seen == [{"engine": "built"}]
    assert folder.parents[1].stat().st_mode & 0o777 == 0o700


def test_a_rebuild_is_seen_by_later_workers_only_once_it_is_whole(folder):
    first = loaded(folder, engine="small", profile="1-1")
    second = loaded(folder)
    (first.path / "profile").write_text("1-64")
    assert contents(loaded(folder)) == {"engine": "small", "profile": "1-1"}
    (first.path / "engine").write_text("larger")
    first.publish()
    assert contents(second) == {"engine": "small", "profile": "1-1"}
    second.close()  # It built nothing, so it has nothing to publish.
    assert contents(loaded(folder)) == {"engine": "larger", "profile": "1-64"}


def test_engines_that_fail_a_load_are_dropped(folder):
    loaded(folder, engine="corrupt")
    with pytest.raises(ValueError, match="deserialize"), EngineCache(folder).loading():
        raise ValueError("cannot deserialize")
    assert contents(loaded(folder)) == {}


def test_a_dead_workers_copy_is_removed_and_a_living_ones_is_not(folder):
    dead, living = loaded(folder, engine="built"), loaded(folder)
    os.close(dead._presence)  # As its death would.
    loaded(folder)
    assert (dead.path.exists(), contents(living)) == (False, {"engine": "built"})
