"""A write that no worker can intercept must reach no other release."""

import os
import subprocess

import pytest

from shoal.scheduler.store.disk.objects import ObjectStore
from tests.support.store_rig import folder_of, large

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="file modes protect other users' files")


def overwrite(source, name="1/weights"):
    """As a child program would. It is refused unless the user is root."""
    subprocess.run(["sh", "-c", 'printf x 1<> "$0"', folder_of(source) / name], check=False)


def weights(source, name="1/weights"):
    return (folder_of(source) / name).read_bytes()


def add(rig, model, file):
    rig.write(f"1/{file}", "", model)
    rig.write("1/weights", large("a"), model)
    return rig.load(name=model)


@pytest.mark.parametrize("other_file", ["model.py", "model.onnx"])
@pytest.mark.parametrize("writer_first", [True, False])
def test_a_native_write_reaches_no_other_model(rig, other_file, writer_first):
    models = [("m", "model.py"), ("n", other_file)]
    loaded = {name: add(rig, name, file) for name, file in models[:: 1 if writer_first else -1]}
    overwrite(loaded["m"])
    assert weights(loaded["n"]) == weights(add(rig, "later", other_file)) == large("a")


def test_a_native_write_reaches_neither_the_next_release_nor_an_equal_file(rig):
    rig.write("1/twin", large("a"))
    old = add(rig, "m", "model.py")
    new = rig.load("max_batch_size: 2")
    overwrite(old, "1/twin")
    assert weights(old) == weights(new) == weights(new, "1/twin") == large("a")


def test_models_without_code_share_one_file(rig):
    first, second = (folder_of(add(rig, name, "model.onnx")) for name in "no")
    assert (first / "1/weights").samefile(second / "1/weights")


def test_a_file_is_linked_again_once_its_release_has_stopped(rig):
    add(rig, "m", "model.py")
    rig.retain()
    assert add(rig, "n", "model.py").files.shared


@as_root
def test_with_no_room_for_a_copy_the_file_is_pinned(rig, monkeypatch):
    first = add(rig, "m", "model.py")
    monkeypatch.setattr(ObjectStore, "disk_has_room", lambda self, size_bytes: False)
    second = add(rig, "n", "model.py")
    overwrite(first)
    assert [file.path for file in second.files.pinned] == [str(rig.root / "n/1/weights")]
    assert weights(second) == large("a")
