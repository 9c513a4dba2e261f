"""`shoal check` without `--load`, which reads files and runs no model."""

import csv
from pathlib import Path

import onnx
import pytest
from onnx import helper

from shoal.cli.main import run_command
from shoal.errors import ShoalError
from tests.support.paths import ROOT

PUBLIC_CONFIGS = ROOT.parent / "shared" / "configs"

PLAIN_MODEL = "raise SystemExit('ran')\nclass TritonPythonModel:\n    pass\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(capsys):
    return lambda *argv: (run(argv), capsys.readouterr().out)


def run(argv):
    return run_command(["check", *argv])


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def python_model(config, code=PLAIN_MODEL, name="m"):
    write(f"models/{name}/config.pbtxt", config)
    write(f"models/{name}/1/model.py", code)


def onnx_model(config):
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["rows", 3]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    write("models/m/config.pbtxt", config)
    Path("models/m/1").mkdir()
    onnx.save(model, "models/m/1/model.onnx")


def signature(input_dims, output_dims, max_batch_size=8):
    return (
        f"max_batch_size: {max_batch_size}\n"
        f'input {{ name: "x" data_type: TYPE_FP32 dims: {input_dims} }}\n'
        f'output {{ name: "y" data_type: TYPE_FP32 dims: {output_dims} }}\n'
    )


def test_an_error_shows_file_line_column_the_line_and_the_hint(check):
    write("a.pbtxt", 'name: "a"\ninput { dim: [1] }\n')
    assert check("a.pbtxt") == (
        1,
        "error: a.pbtxt:2:9: unknown field 'dim' in 'input'\n"
        "  | input { dim: [1] }\n"
        "  |         ^\n"
        "  help: did you mean 'dims'?\n",
    )


def test_a_file_is_checked_only_for_syntax_and_field_names(check):
    write("a.pbtxt", "max_batch_size: -1 sequence_batching {}")
    assert check("a.pbtxt") == (0, "ok: a.pbtxt\n")


def test_a_warning_does_not_fail_the_check(check):
    write("a.pbtxt", 'name: "${name}"')
    status, output = check("a.pbtxt")
    assert status == 0
    assert output.startswith("warning: a.pbtxt:1:8: ${name} looks like a placeholder")


def test_every_model_of_a_repository_is_reported_with_a_path_that_opens(check):
    python_model("oops: 1", name="bad")
    python_model("", name="good")
    status, output = check("models")
    assert status == 1
    assert output.startswith("error: models/bad/config.pbtxt:1:1: unknown field 'oops'")
    assert output.endswith("ok: models/good\n1 passed, 1 failed\n")


def test_a_folder_that_is_no_model_is_skipped_with_a_notice(check):
    python_model("")
    Path("models/lost+found").mkdir()
    notice = "skipped: models/lost+found: it is a system folder, and not a model"
    assert check("models") == (0, f"{notice}\nok: models/m\n")


def test_one_model_is_checked_by_its_folder(check, monkeypatch):
    python_model('name: "m"')
    assert check("models/m/") == (0, "ok: models/m\n")
    monkeypatch.chdir("models/m")
    assert check(".") == (0, "ok: .\n")


def test_a_named_config_is_checked_on_request(check):
    python_model("")
    write("models/m/configs/big.pbtxt", "oops: 1")
    assert check("models")[0] == 0
    assert "models/m/configs/big.pbtxt:1:1" in check("models", "--model-config-name=big")[1]


def test_a_path_with_nothing_to_check_fails(check):
    Path("empty").mkdir()
    status, output = check("absent", "empty")
    assert status == 1
    assert "absent: there is no such file or folder" in output
    assert "empty: there is no model here" in output


def test_a_remote_repository_is_refused():
    with pytest.raises(ShoalError, match="sync"):
        run(["s3://bucket/models"])


def test_a_backend_must_be_installed(check):
    python_model('backend: "pyhton"')
    status, output = check("models")
    assert status == 1
    assert "models/m/config.pbtxt:1:1: there is no backend called 'pyhton'" in output


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("class TritonPythonModel:\n    def f(:\n", "models/m/1/model.py:2:11: invalid syntax"),
        ("class TritonPythonModel: pass\nreturn\n", "models/m/1/model.py:2:1: 'return' outside"),
        ("class Model: pass\n", "model.py does not define the class TritonPythonModel"),
    ],
)
def test_a_python_model_is_compiled(check, code, error):
    python_model("", code)
    status, output = check("models")
    assert status == 1
    assert error in output


@pytest.mark.parametrize(
    ("code", "flags", "status"),
    [
        (PLAIN_MODEL, [], 1),
        ("class TritonPythonModel:\n    def auto_complete_config(c): ...\n", [], 0),
        ("from base import Base\nclass TritonPythonModel(Base): ...\n", [], 0),
        ("from other import TritonPythonModel\n", [], 0),
        ("from other import TritonPythonModel\n", ["--disable-auto-complete-config"], 1),
    ],
)
def test_a_gap_in_a_config_is_an_error_unless_the_model_may_fill_it(check, code, flags, status):
    python_model('input { name: "x" dims: [1] }', code)
    assert check("models", *flags)[0] == status


@pytest.mark.parametrize(
    ("config", "warns"),
    [
        (signature([-1, 3, 224, 224], [-1, 1000]), True),
        (signature([8, 16], [8, 4]), True),
        (signature([1, 3, 224, 224], [1, 1000]), True),
        (signature([-1, 3, 224, 224], [-1, 1000], max_batch_size=0), False),
        (signature([-1], [-1]), False),
        (signature([-1, -1], [-1, -1]), False),
        (signature([-1, 80], [256]), False),
        (signature([1, 28, 28], [10]), False),
    ],
)
def test_dims_that_seem_to_repeat_the_batch_dimension_are_a_warning(check, config, warns):
    python_model(config)
    status, output = check("models")
    assert status == 0
    assert ("config.pbtxt:2:47: every tensor's dims start with" in output) == warns


@pytest.mark.parametrize("config", ["", signature([3], [3])])
def test_an_onnx_model_that_fits_its_config_passes(check, config):
    onnx_model(config)
    assert check("models") == (0, "ok: models/m\n")


def test_an_onnx_file_settles_that_the_batch_dimension_is_repeated(check):
    onnx_model(signature([-1, 3], [3]))
    status, output = check("models")
    assert status == 1
    assert output.startswith("error: models/m/config.pbtxt:2:")
    assert "batch" in output


def test_a_damaged_onnx_file_fails(check):
    write("models/m/1/model.onnx", "not a model")
    status, output = check("models")
    assert (status, output.startswith("error: models/m")) == (1, True)


@pytest.mark.corpus
def test_public_configs_pass_exactly_when_protobuf_parses_them(check):
    with (PUBLIC_CONFIGS / "index.tsv").open(encoding="utf-8") as index:
        rows = list(csv.DictReader(index, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert len(rows) == 233
    for row in rows:
        status, output = check(str(PUBLIC_CONFIGS / "files" / row["file"]))
        assert status == {"yes": 0, "no": 1}[row["parses"]], output
        if status:
            line = row["error"].partition(":")[0]
            assert f"{row['file']}:{line}:" in output
            assert "was not filled in" in output


def ensemble(name, model, version=-1, key="x"):
    step = f"""model_name: "{model}" model_version: {version}
        input_map {{ key: "{key}" value: "x" }} output_map {{ key: "y" value: "y" }}"""
    steps = f'platform: "ensemble" ensemble_scheduling {{ step {{ {step} }} }}'
    write(f"models/{name}/config.pbtxt", signature([3], [3]) + steps)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"model": "m"}, "ok: models/e\n"),
        ({"model": "mm"}, "help: did you mean 'm'?"),
        ({"model": "m", "version": 2}, "needs version 2 of 'm', which serves 1"),
        ({"model": "m", "key": "xs"}, "models/e/config.pbtxt:5:26: 'm' has no input 'xs'"),
    ],
)
def test_an_ensemble_is_compared_with_what_its_steps_files_say(check, step, expected):
    onnx_model("max_batch_size: 8")
    ensemble("e", **step)
    assert expected in check("models")[1]


def test_a_step_that_may_complete_itself_is_given_the_benefit_of_the_doubt(check):
    ensemble("e", "m")
    python_model(signature([4], [3]))
    assert "'x' is [-1, 3] as the ensemble's input, but [-1, 4] as" in check("models")[1]
    python_model("", "class TritonPythonModel:\n    def auto_complete_config(config): ...")
    assert check("models")[0] == 0


def test_ensembles_that_contain_each_other_fail_with_those_that_use_them(check):
    for name, step in ("ab", "bc", "ca", "da"):
        ensemble(name, step)
    output = check("models")[1]
    assert "models/b/config.pbtxt:4:51: the ensemble contains itself: b -> c -> a -> b" in output
    assert "models/d/config.pbtxt:4:51: the step 'a' would not load" in output
    assert output.endswith("0 passed, 4 failed\n")


def test_an_ensemble_given_alone_is_checked_alone(check):
    ensemble("e", "elsewhere")
    assert check("models/e") == (0, "ok: models/e\n")


def test_backends_written_in_python_are_found_and_compiled(check):
    python_model('backend: "mine"' + signature([3], [3]))
    assert "--backend-directory a folder that holds mine/model.py" in check("models")[1]
    write("backends/mine/model.py", PLAIN_MODEL)
    assert check("models", "--backend-directory=backends") == (0, "ok: models/m\n")
    write("backends/mine/model.py", "def")
    assert "backends/mine/model.py:1:4" in check("models", "--backend-directory=backends")[1]


def test_an_environment_must_exist_and_have_a_python(check):
    python_model('parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env" } }')
    assert "there is no such folder or archive" in check("models")[1]
    Path("env").mkdir()
    assert "it has no bin/python" in check("models")[1]
    write("env/bin/python", "")
    assert check("models")[0] == 0


def test_a_model_for_gpus_is_checked_on_the_cpu_with_each_of_its_files(check):
    files = 'cc_model_filenames [{ key: "8.0" value: "a.onnx" }, { key: "9.0" value: "b.onnx" }]'
    onnx_model(f'backend: "onnxruntime" instance_group {{ kind: KIND_GPU gpus: 3 }} {files}')
    Path("models/m/1/model.onnx").rename("models/m/1/a.onnx")
    status, output = check("models")
    assert status == 0
    assert "model file missing: 1/b.onnx" in output
    assert "note: models/m: not checked: that the GPUs which it asks for are there" in output

    write("models/m/1/b.onnx", "not a model")
    status, output = check("models")
    assert status == 1
    assert "b.onnx" in output
