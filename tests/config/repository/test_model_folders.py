"""Which folders of a repository are taken for models."""

import os

import pytest

from tests.config.repositories import ReadableRepository


def contents(root, *files, known=()):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir() if name.endswith("/") else (root / name).touch()
    return ReadableRepository([str(root)]).contents(known)


@pytest.mark.parametrize(
    "file",
    [
        *("lost+found/", "lost+found/12/model.py", "__pycache__/a.pyc", "@eaDir/config.pbtxt/"),
        *("empty/", "common/util.py", "docs/images/1", "x/configs/a.yaml", "old/m/config.pbtxt"),
        *("logs/2026/", "logs/2026/a.log", "logs/2026/12/a.log", "runs/1/out.json", "docs/v2/a.md"),
    ],
)
def test_a_folder_that_is_plainly_no_model_is_skipped(tmp_path, file):
    found = contents(tmp_path, "m/1/model.py", file)
    assert (list(found.roots), list(found.skipped)) == (["m"], [tmp_path / file.split("/")[0]])


@pytest.mark.parametrize(
    "file",
    [
        *("config.pbtxt", "config.pbtx", "Config.pbtxt", "config.pbtxt.txt", "configs/a.pbtxt"),
        *("1/", "01/model.py", "v1/model.py", "1.0/model.py", "model.py", "resnet.onnx"),
        *("2/net.onnx", "2/Model.PY", "2/model.savedmodel/", "2/xgboost.json", "2/config.pbtxt"),
    ],
)
def test_a_model_with_a_mistake_is_not_skipped(tmp_path, file):
    found = contents(tmp_path, "m/1/model.py", f"n/{file}")
    assert (list(found.roots), found.skipped) == (["m", "n"], {})


def test_an_unreadable_folder_is_skipped_only_if_its_name_tells(tmp_path, monkeypatch):
    def refuse(path, original=os.scandir):  # A mode would not stop root.
        if path != tmp_path:
            raise PermissionError
        return original(path)

    monkeypatch.setattr(os, "scandir", refuse)
    assert list(contents(tmp_path, "lost+found/", "m/").roots) == ["m"]


def test_a_repository_one_folder_too_high_does_not_pass_for_empty(tmp_path):
    assert list(contents(tmp_path, "lost+found/", "models/m/config.pbtxt").roots) == ["models"]


def test_a_known_model_may_be_empty(tmp_path):
    assert list(contents(tmp_path, "m/", "n/", known={"m"}).roots) == ["m"]


def test_a_skipped_folder_does_not_clash_with_a_model_of_another_repository(tmp_path):
    contents(tmp_path, "a/m/notes", "b/m/1/model.py")
    assert (
        ReadableRepository([str(tmp_path / "a"), str(tmp_path / "b")]).locate("m")
        == tmp_path / "b/m"
    )
