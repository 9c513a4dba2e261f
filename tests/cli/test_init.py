"""`python -m tests.cli.test_init` regenerates the starter repository's ONNX model."""

import itertools
import json
import shlex
from importlib.resources import files

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from shoal.cli.main import run_command
from shoal.errors import Code, ShoalError
from tests.support.backends import Instance, isolated_imports

COLOR_MODEL = files("shoal.cli") / "starter/color/1/model.onnx"
STARTER_FILES = {
    "color/1/model.onnx",
    "color/config.pbtxt",
    "color/labels.txt",
    "slugify/1/model.py",
    "slugify/config.pbtxt",
}


def build_color_model():
    """The softmax of minus the squared distance from a pixel to each corner of the RGB cube.

    The pixel's own square is the same for every corner, so the rest is one linear layer. Each
    weight is exact in float32, which makes the file the same on every machine.
    """
    corners = np.array(list(itertools.product((0, 255), repeat=3)), np.float32)
    sharpness = 2.0**-14
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["rgb", "weights", "bias"], ["scores"]),
            helper.make_node("Softmax", ["scores"], ["probabilities"]),
        ],
        "color",
        [helper.make_tensor_value_info("rgb", TensorProto.FLOAT, ["rows", 3])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["rows", 8])],
        [
            numpy_helper.from_array(2 * sharpness * corners.T, "weights"),
            numpy_helper.from_array(-sharpness * (corners**2).sum(axis=1), "bias"),
        ],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


@pytest.fixture
def starter(tmp_path):
    directory = tmp_path / "new" / "my models"
    assert run_command(["init", str(directory), "--quiet"]) == 0
    return directory


def stamps(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.stat().st_mtime_ns for path in paths}


def test_the_packaged_onnx_model_is_the_one_that_this_file_builds():
    onnx.checker.check_model(build_color_model(), full_check=True)
    assert onnx.load_from_string(COLOR_MODEL.read_bytes()) == build_color_model()


def test_the_starter_repository_passes_check_without_a_warning(starter, capsys):
    assert set(stamps(starter)) == STARTER_FILES
    assert run_command(["check", str(starter)]) == 0
    assert "warning" not in capsys.readouterr().out


def test_the_color_model_names_the_nearest_color(starter):
    model = Instance(starter / "color")
    pixels = np.array([[250, 20, 20], [240, 230, 40], [10, 10, 200], [5, 5, 5]], np.float32)
    best = model.infer(rgb=pixels)["probabilities"].argmax(axis=1)
    labels = model.spec.outputs[0].labels
    assert [labels[index] for index in best] == ["red", "yellow", "blue", "black"]
    assert model.spec.batching


def test_the_slugify_model_fails_only_the_request_that_is_not_text(starter):
    titles = np.array([["Crème Brûlée, Explained!".encode()], [b""]], object)
    with isolated_imports():
        model = Instance(starter / "slugify")
        good, bad = model.execute({"text": titles}, {"text": np.array([[b"\xff"]], object)})
    assert good.outputs["slug"].tolist() == [["creme-brulee-explained"], [""]]
    assert bad.code == Code.INVALID_ARG
    assert model.spec.batching


def test_a_second_run_touches_nothing(starter):
    before = stamps(starter)
    assert run_command(["init", str(starter)]) == 0
    assert stamps(starter) == before


def test_a_changed_file_is_kept_and_a_missing_one_is_restored(starter, capsys):
    changed, missing = starter / "slugify/1/model.py", starter / "color/labels.txt"
    changed.write_text("# mine")
    missing.unlink()
    run_command(["init", str(starter)])
    output = capsys.readouterr().out
    assert changed.read_text() == "# mine"
    assert missing.read_text().startswith("black\n")
    assert f"kept  {changed}" in output
    assert f"created  {missing}" in output


def test_the_printed_commands_survive_the_shell(starter, capsys):
    run_command(["init", str(starter)])
    lines = capsys.readouterr().out.splitlines()
    serve, curl = (shlex.split(line) for line in lines if line.startswith(("  shoal", "  curl")))
    assert serve[:3] == ["shoal", "serve", f"--model-repository={starter}"]
    assert json.loads(curl[-1])["inputs"][0]["name"] == "text"


def test_a_file_in_the_way_is_an_error_that_names_it(tmp_path):
    (tmp_path / "models").write_text("mine")
    with pytest.raises(ShoalError, match=r"cannot write .*models/color.*Not a directory"):
        run_command(["init", str(tmp_path / "models")])


if __name__ == "__main__":
    onnx.save(build_color_model(), str(COLOR_MODEL))
