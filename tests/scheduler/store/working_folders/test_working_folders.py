"""What a model finds in the folder that it runs in, and around it."""

import os
import shutil
import sys
from pathlib import Path

import msgspec
import pytest

from shoal.scheduler.store.snapshots import snapshot
from shoal.scheduler.store.working_folders import siblings
from tests.support.configs import parameter
from tests.support.store_rig import folder_of, large, link, write


def test_nothing_done_to_the_repository_reaches_a_working_folder(rig):
    rig.write("1/model.py", "# Old.")
    rig.write("1/weights", large("a"))
    write(rig.top / "blobs/vocabulary", "old")
    link(rig.root / "m/1/vocabulary", "../../../blobs/vocabulary")
    folder = folder_of(rig.load()) / "1"
    for path in (rig.root / "m/1").iterdir():
        path.write_text("new")
    rig.write("1/extra")
    rig.scan()
    assert {path.name: path.read_text()[:6] for path in folder.iterdir()} == {
        "model.py": "# Old.",
        "weights": "aaaaaa",
        "vocabulary": "old",
    }


def test_small_files_are_private_and_large_ones_are_stored_once(rig):
    for model in "mn":
        rig.write("1/model.py", "", model)
        rig.write("1/weights", large("a"), model)
    first, second = rig.load(), rig.load(name="n")
    (folder_of(first) / "1/model.py").write_text("# Changed.")
    write(folder_of(first) / "requests.log")
    assert (folder_of(second) / "1/model.py").read_text() == ""
    assert rig.large_objects() == "a"
    assert first.files.shared == (bytes(folder_of(first) / "1/weights"),)
    assert rig.scan() is first
    assert not (rig.root / "m/requests.log").exists()


def test_paths_that_leave_the_folder_resolve_in_the_real_file_system(rig):
    write(rig.root / "common/text", "common")
    write(rig.top / "above", "above")
    folder = folder_of(rig.load())
    assert (folder / "../common/text").read_text() == "common"
    assert (folder.parents[1] / "above").read_text() == "above"
    assert (folder / "../m/1").resolve() == folder / "1"

    write(rig.root / "later", "later")
    shutil.rmtree(rig.root / "common")
    rig.scan()
    assert sorted(path.name for path in folder.parent.iterdir()) == ["later", "m"]


def test_siblings_survive_a_link_swap_and_the_removal_of_the_old_tree(rig):
    for name in ("r1", "r2"):
        write(rig.top / "trees" / name / "models/m/1/model.py")
        write(rig.top / "trees" / name / "models/beside", name)
        write(rig.top / "trees" / name / "above", name)
    write(rig.top / "outside", "outside")
    link(rig.top / "current", "trees/r1")
    rig.root = rig.top / "current/models"
    folder = folder_of(rig.load())
    link(rig.top / "current", "trees/r2")
    shutil.rmtree(rig.top / "trees/r1")
    assert [(folder / name).read_text() for name in ("../beside", "../../above")] == ["r2", "r2"]
    assert (folder.parents[2] / "outside").read_text() == "outside"  # As `dirname` would go.


def test_a_repository_may_be_named_with_dots(rig):
    (rig.top / "elsewhere").mkdir()
    rig.root = rig.top / "elsewhere" / ("../" * 40) / rig.root.relative_to("/")
    assert folder_of(rig.load()).resolve().is_relative_to(rig.path)


def test_a_linked_model_keeps_its_name_and_its_real_neighbours(rig):
    write(rig.top / "builds/build-7/1/model.py")
    write(rig.top / "builds/notes", "notes")
    link(rig.root / "linked", "../builds/build-7")
    folder = folder_of(rig.load(name="linked"))
    assert (folder.name, folder.resolve().name) == ("linked", "build-7")
    assert folder.resolve().is_relative_to(rig.path)
    assert (folder / "../notes").read_text() == "notes"


def test_a_link_stays_a_link_to_a_copy_that_has_its_own_neighbours(rig):
    write(rig.top / "code/main.py")
    write(rig.top / "code/helper.py", "# Helper.")
    link(rig.root / "m/1/model.py", rig.top / "code/main.py")
    file = folder_of(rig.load()) / "1/model.py"
    assert file.is_symlink()
    assert file.resolve().is_relative_to(rig.path)
    assert file.resolve().with_name("helper.py").read_text() == "# Helper."


def test_a_kubernetes_volume_is_copied_through_its_hidden_folders(rig):
    rig.write("..2026/config.pbtxt", "max_batch_size: 2", "k")
    rig.write("..2026/1/model.py", "# Code.", "k")
    link(rig.root / "k/..data", "..2026")
    for name in ("config.pbtxt", "1"):
        link(rig.root / "k" / name, f"..data/{name}")
    source = rig.load(name="k")
    shutil.rmtree(rig.root / "k")
    assert source.config["max_batch_size"] == 2
    assert (folder_of(source) / "..data/1/model.py").read_text() == "# Code."


def test_what_cannot_be_copied_points_where_it_did(rig):
    os.mkfifo(rig.root / "m/pipe")
    targets = {"all": rig.top, "gone": rig.top / "gone", "null": Path("/dev/null"), "s": rig.path}
    for name, target in targets.items():
        link(rig.root / "m" / name, target)
    link(rig.root / "m/cache", "1/cache")
    folder = folder_of(rig.load())
    assert {name: (folder / name).resolve() for name in targets} == targets
    assert (folder / "pipe").samefile(rig.root / "m/pipe")
    assert (folder / "cache").resolve() == folder / "1/cache"


def test_a_store_inside_a_linked_folder_is_not_copied_into_itself(rig):
    rig.path = rig.top / "data/store"
    link(rig.root / "m/data", rig.top / "data")
    write(rig.top / "data/weights")
    source = rig.load()
    assert rig.scan() is source


def test_uncounted_entries_are_copied_if_small_and_otherwise_linked(rig, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_UNCOUNTED_BYTES", 10)
    monkeypatch.setattr(snapshot, "MAX_UNCOUNTED_FILES", 2)
    monkeypatch.setattr(snapshot, "MAX_UNCOUNTED_TOTAL_BYTES", 15)
    sizes = {
        ".small/a": 5,
        ".big/a": 11,
        ".many/a": 0,
        ".many/b": 0,
        ".many/c": 0,
        "1/a": 8,
        "2/a": 8,
    }
    for name, size_bytes in sizes.items():
        rig.write(name, bytes(size_bytes))
    rig.write("3/model.py")
    folder = folder_of(rig.load())
    assert all((folder / name).exists() for name in sizes)
    assert {path.name for path in folder.iterdir() if path.is_symlink()} == {".big", ".many", "1"}


def test_bytecode_is_kept_only_in_an_environment(rig):
    for name in ("1/__pycache__/model.pyc", ".venv/lib/__pycache__/a.pyc"):
        rig.write(name)
    os.utime(rig.write(".venv/lib/a.py", "InferenceRequest"), (1234, 1234))
    link(rig.root / "m/.venv/bin/python", sys.executable)
    source = rig.load(parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/.venv"))
    environment = folder_of(source) / ".venv"
    assert (source.environment, source.mentions) == (str(environment), None)
    assert not (folder_of(source) / "1/__pycache__").exists()
    assert (environment / "lib/__pycache__/a.pyc").exists()
    assert (environment / "lib/a.py").stat().st_mtime == 1234
    assert (environment / "bin/python").samefile(sys.executable)
    rig.write(".venv/lib/__pycache__/b.pyc")
    assert rig.scan() is source


@pytest.mark.parametrize("budget_bytes", [0, 1], ids=["stored", "pinned"])
def test_a_files_name_need_not_be_utf_8(rig, budget_bytes):
    rig.flags = {"release_budget": budget_bytes}
    name = os.fsdecode(b"1/caf\xe9")
    rig.write(name, large("a"))
    source = rig.load()
    msgspec.msgpack.encode(source)
    rig.stop()
    assert rig.open(source) == source
    assert (folder_of(source) / name).read_bytes() == large("a")


def test_the_links_to_siblings_are_bounded_and_share_their_inodes(rig, monkeypatch):
    monkeypatch.setattr(siblings, "MAX_SIBLINGS", 4)
    for name in "ABn":
        rig.write("1/model.py", "", name)
    for name in "abcdef":
        write(rig.root / name)
    first, second = (folder_of(rig.load(name=name)).parent for name in "mn")
    assert sorted(path.name for path in first.iterdir()) == [*"abcdm"]
    assert (first / "a").lstat().st_ino == (second / "a").lstat().st_ino


@pytest.mark.parametrize(
    ("file", "config", "linked"),
    [("1/a", "", False), ("1/ops.so", "", True), ("1/a", parameter("x", "../../beside"), True)],
)
def test_a_model_that_is_only_data_gets_no_links_to_siblings(rig, file, config, linked):
    write(rig.root / "beside")
    for name in ("1/model.onnx", file):
        rig.write(name)
    assert (folder_of(rig.load('backend: "onnxruntime"' + config)) / "../beside").exists() == linked


def test_a_model_may_have_the_longest_name(rig):
    rig.write("1/model.py", "", "é" * 127)
    assert folder_of(rig.load(name="é" * 127)).name == "é" * 127
