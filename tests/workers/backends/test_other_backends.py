"""Backends that are not there, those whose library is not, and one that a package adds."""

import re
import subprocess
import sys

import numpy as np
import pytest

from shoal.testing import Code, Model, ShoalError
from tests.support.backends import write_model
from tests.support.paths import ROOT
from tests.support.server import Server, tensor, wait_for

GUIDE = ROOT / "docs/develop/add-a-backend.md"
TENSORS = """max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [%d] }
    output { name: "y" data_type: TYPE_FP32 dims: [1] }"""


def test_an_unknown_backend_gets_a_list_of_those_installed(tmp_path):
    with pytest.raises(ShoalError, match="there is no backend called 'dali'") as raised:
        Model(write_model(tmp_path / "m", 'backend: "dali"', {"1/model.dali": ""}))
    listed = re.search(r"installed backends: (.*?);", raised.value.message)[1].split(", ")
    assert {"fil", "onnxruntime", "openvino", "python", "tensorflow"} <= set(listed)


@pytest.mark.parametrize(
    ("backend", "library", "file", "content"),
    [
        ("fil", "xgboost", "xgboost.json", "{}"),
        ("fil", "lightgbm", "model.txt", "tree\n"),
        ("fil", "treelite", "checkpoint.tl", b"\4\0\0\0\1\0\0\0\2\0\0\0"),
        ("openvino", "openvino", "model.xml", ""),
        ("tensorflow", "tensorflow", "model.savedmodel/saved_model.pb", ""),
    ],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, backend, library, file, content):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(
        ShoalError, match=rf"{library} is not installed.*shoal\[{backend}\]"
    ) as raised:
        Model(write_model(tmp_path / "m", f'backend: "{backend}"', {f"1/{file}": content}))
    assert raised.value.code == Code.UNAVAILABLE


def test_the_guides_package_installs_and_serves(tmp_path):
    (package := tmp_path / "package").mkdir()
    for language, name in (("python", "shoal_matrix.py"), ("toml", "pyproject.toml")):
        (package / name).write_text(re.search(f"(?s)```{language}\n(.*?)```", GUIDE.read_text())[1])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--no-index", "--no-build-isolation", "--no-deps", f"--target={tmp_path}/site"]
    subprocess.run([*pip, package], check=True)
    for name, size in (("right", 2), ("wrong", 3)):
        model = write_model(tmp_path / "models" / name, f'backend: "matrix" {TENSORS % size}', {})
        (model / "1").mkdir()
        np.save(model / "1/weights.npy", np.float32([[1], [10]]))
    write_model(tmp_path / "models/unknown", 'backend: "abacus"', {"1/beads": ""})

    flags = ("--exit-on-error=false", "--strict-readiness=false")
    with Server(tmp_path / "models", *flags, env={"PYTHONPATH": f"{tmp_path}/site"}) as server:
        server.wait_for_log(r"(?s)the matrix takes 2 values.*write dims: \[2\]")
        server.wait_for_log("installed backends: .*identity, matrix, onnxruntime")
        wait_for(lambda: server.ready("right"))
        assert server.infer("right", tensor("x", "FP32", [1, 2], [2, 3])).outputs == {"y": [32]}


def test_nothing_tells_users_to_install_shoal_by_a_name_that_is_not_its_own_on_pypi():
    root = ROOT
    folders = ("config", "docs", "examples", "frontend", "scheduler", "src", "workers")
    files = [one for name in folders for one in (root / name).rglob("*.[mp][dy]")]
    advice = re.compile(r"pip install ['\"]?shoal\[[^]]*\](?! @)")
    assert [one for one in (root / "README.md", *files) if advice.search(one.read_text())] == []
