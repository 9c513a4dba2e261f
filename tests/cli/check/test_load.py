"""`shoal check --load`, run as a command, with real workers."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from shoal.errors import ShoalError
from tests.cli.check.test_static import onnx_model, run, signature, write
from tests.support.configs import parameter
from tests.support.environments import make_environment, pack
from tests.support.llm_engines import FakeEngines
from tests.support.server import LIMIT_S, SHOAL, Server, alive, tensor, wait_for

slow = pytest.mark.slow

TENSORS = signature([1], [1], max_batch_size=0)
WARM_UP = """model_warmup { name: "w" batch_size: 1
    inputs { key: "x" value { data_type: TYPE_FP32 dims: [1] zero_data: true } } }"""
FIGURES = r"loaded in \d+\.\d s, (\d+) MiB"
# `initialize` is on line 5, and `execute` on line 8.
MODEL = """\
import os, signal, subprocess, sys, time, numpy as np
import triton_python_backend_utils as pb_utils
class TritonPythonModel:
    def initialize(self, args):
        {initialize}
    def execute(self, requests):
        y = pb_utils.Tensor("y", np.ones(1, np.float32))
        {execute}
        return [pb_utils.InferenceResponse([y]) for _ in requests]
def call(name):
    x = pb_utils.Tensor("x", np.ones(1, np.float32))
    if pb_utils.InferenceRequest(model_name=name, requested_output_names=["y"], inputs=[x]).exec().has_error():
        raise RuntimeError("no answer")
def note(text):
    with open("notes", "a") as file:
        print(text, file=file)
"""  # noqa: E501


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scratch").mkdir()
    monkeypatch.setenv("SHOAL_ENVIRONMENT_DIR", str(tmp_path / "scratch"))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def model(name, initialize="pass", execute="pass", config="", version=1):
    write(f"models/{name}/config.pbtxt", f'backend: "python"\n{TENSORS}{config}')
    write(f"models/{name}/{version}/model.py", MODEL.format(initialize=initialize, execute=execute))


def ensemble(name, step):
    steps = f"""ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1
        input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "y" }} }} }}"""
    write(f"models/{name}/config.pbtxt", f'platform: "ensemble"\n{TENSORS}{steps}')


def check(*argv):
    """Returns the exit status and the report, having seen that no temporary file is left."""
    command = [*SHOAL, "check", "--load", *argv]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, check=False)
    assert done.stderr == ""
    assert list(Path("scratch").iterdir()) == []
    return done.returncode, done.stdout


def notes():
    return Path("notes").read_text().split() if Path("notes").exists() else []


def test_a_missing_import_fails_and_a_good_model_is_measured():
    model("bad", "print('last words'); import no_such_package")
    model("good", "print('chatter'); note(os.getpid())", config="instance_group { count: 3 }")
    files = sorted(Path("models").rglob("*"))
    assert run(["models"]) == 0

    status, report = check("models")
    assert status == 1
    assert "1/model.py, line 5: ModuleNotFoundError: No module named 'no_such_package'" in report
    assert re.search(rf"ok: models/good\n  version 1: {FIGURES} \(one of 3 instances\)\n", report)
    assert "  | last words\n" in report and "chatter" not in report
    assert report.endswith("1 passed, 1 failed\n")
    (worker,) = notes()
    assert not psutil.pid_exists(int(worker))
    assert sorted(Path("models").rglob("*")) == files


def test_a_failed_load_shows_the_models_output_without_the_checks_own_audit_records():
    model("bad", "print('audit: my own words'); import no_such_package")
    status, report = check("models")
    assert status == 1
    assert re.findall(r"(?m)^  \| audit: .*", report) == ["  | audit: my own words"]


def test_what_fails_the_static_check_is_not_loaded(capsys):
    model("m", "note('ran')", config="no_such_field: 1")
    write("alone.pbtxt", TENSORS)
    assert run(["--load", "models", "alone.pbtxt"]) == 1
    report = capsys.readouterr().out
    assert "unknown field 'no_such_field'" in report
    assert "alone.pbtxt: a file cannot be loaded" in report
    assert notes() == []


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "give a model's folder"),
        (["m", "--wait-secs=0"], "--wait-secs must be"),
        (["m", "--backend-config=nonsense"], "--backend-config: "),
        (["--config=absent.toml"], "cannot read the settings file"),
    ],
)
def test_bad_arguments_are_explained(argv, message):
    with pytest.raises(ShoalError, match=message):
        run(["--load", *argv])


def test_a_flag_for_loading_needs_load(capsys):
    with pytest.raises(SystemExit):
        run(["models", "--config=shoal.toml"])
    assert "--config needs --load" in capsys.readouterr().err


@slow
def test_a_failing_warm_up_a_crash_and_a_hang_each_name_their_line():
    limit = parameter("shoal.load_timeout_ms", 4000)
    model("cold", execute="raise ValueError('too cold')", config=WARM_UP)
    model("crash", "os.kill(os.getpid(), signal.SIGSEGV)")
    model("hang", "time.sleep(600)", config=limit)
    status, report = check("models")
    assert status == 1
    assert re.search(r"warm-up 'w' failed: .*too cold \(at 1/model.py, line 8\)", report)
    assert "killed by SIGSEGV while loading (at 1/model.py, line 5)" in report
    assert "(shoal.load_timeout_ms) (at 1/model.py, line 5)" in report


@slow
def test_the_check_goes_on_after_its_own_limit_or_the_death_of_its_scheduler():
    model("a", "time.sleep(600)")
    assert check("models", "--wait-secs=0.5")[1].startswith("error: models/a: still loading after")
    model("a", "os.kill(os.getppid(), signal.SIGKILL)")
    model("b")
    status, report = check("models")
    assert status == 1 and "error: models/a: " in report and "ok: models/b" in report


@slow
def test_a_flood_of_prints_is_cut_short():
    model("m", "[print('line', n) for n in range(5000)]; sys.exit('enough')")
    report = check("models")[1]
    assert "earlier lines left out]" in report and "line 4999" in report
    assert len(report.splitlines()) < 70


@slow
def test_each_version_has_its_own_memory_with_that_of_its_children():
    hog = "data = b'x' * (200 << 20); print(flush=True); input()"
    start = f"self.child = subprocess.Popen([sys.executable, '-c', {hog!r}], stdin=-1, stdout=-1)"
    model("m")
    model(
        "m", f"{start}; self.child.stdout.readline()", config="version_policy {all {}}", version=2
    )
    status, report = check("models/m")
    small, large = map(int, re.findall(FIGURES, report))
    assert status == 0 and small < 200 < large


@slow
def test_an_onnx_model_loads():
    onnx_model("")
    status, report = check("models")
    assert status == 0 and re.fullmatch(rf"ok: models/m\n  version 1: {FIGURES}\n", report)


@slow
def test_a_model_loads_in_its_own_environment(tmp_path):
    make_environment(tmp_path / "environment", only_here="")
    pack(tmp_path / "environment", tmp_path / "environment.tar.gz")
    config = parameter("EXECUTION_ENV_PATH", tmp_path / "environment.tar.gz")
    model("m", "import only_here", config=config)
    status, report = check("models")
    assert status == 0, report


@slow
def test_a_language_model_starts_its_engine(tmp_path, monkeypatch):
    engines = FakeEngines(tmp_path)
    engines.add("llm")
    monkeypatch.setenv("FAKE_ENGINE_DIR", str(tmp_path))
    monkeypatch.delenv("SHOAL_ENVIRONMENT_DIR")  # Too long a path for the socket of an engine.
    status, report = check("models")
    assert status == 0 and re.search(FIGURES, report), report


@slow
def test_an_ensemble_loads_with_its_steps_and_fails_with_them():
    model("good")
    model("bad", "note('ran'); import no_such_package")
    ensemble("a", "good")
    ensemble("b", "bad")
    assert check("models/a") == (0, "ok: models/a\n  version 1: loaded with its steps\n")
    assert "error: models/b: its step 'bad' does not load" in check("models")[1]
    assert notes() == ["ran"]
    status, report = check("models/b")
    assert status == 1 and "No module named 'no_such_package'" in report


@slow
@pytest.mark.parametrize(
    "caller",
    [
        {"initialize": "call('mid' + 'dle')"},
        {"execute": "call('middle')", "config": WARM_UP},
        {"initialize": "while not pb_utils.is_model_ready('middle'): time.sleep(0.01)"},
        {"initialize": "pb_utils.load_model('middle'); call('middle')"},
    ],
    ids=["initialize", "warm-up", "polling", "load_model"],
)
def test_the_models_that_a_model_calls_while_loading_are_loaded_first(caller):
    model("caller", **caller)
    model("middle", execute="call('last')")
    model("last")
    model("unrelated", "note('ran')")
    status, report = check("models/caller")
    assert status == 0, report
    assert notes() == []


@slow
def test_a_step_may_call_another_model_while_it_loads():
    ensemble("whole", "step")
    model("step", "call('callee')")
    model("callee")
    assert check("models/whole")[0] == 0


@slow
def test_calls_that_can_never_succeed_fail():
    model("a", "call('b')")
    model("b", "call('a')")
    model("c", "call('absent')")
    status, report = check("models/a", "models/c")
    assert status == 1 and report.endswith("0 passed, 2 failed\n")
    assert "it asked for the model 'b', which does not load" in report


@slow
def test_it_reads_the_settings_of_a_running_server_and_does_not_disturb_it(monkeypatch):
    model("m", "note(args['model_instance_kind'])", config="instance_group { kind: KIND_GPU }")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with (
        Server("models", "--cpu-fallback=true") as server,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        systemd.bind("notify")
        monkeypatch.setenv("NOTIFY_SOCKET", str(Path("notify").absolute()))
        settings = f"""
            model-repository = "models"
            cpu-fallback = true
            http-address = "127.0.0.1"
            agent-port = {server.port}
            runtime-dir = "{server.runtime_dir}"
            log-file = "server.log"
        """
        write("shoal.toml", textwrap.dedent(settings))
        assert check("--config", "shoal.toml")[0] == 0
        status, report = check("--config=shoal.toml", "--cpu-fallback=false", "models")
        assert status == 1 and "there is no usable GPU" in report
        assert notes() == ["CPU", "CPU"]
        assert not Path("server.log").exists()
        assert not select.select([systemd], [], [], 0)[0]
        assert server.infer("m", tensor("x", "FP32", [1], [0])).outputs == {"y": [1]}


@pytest.mark.parametrize(
    ("number", "status"),
    [
        pytest.param(signal.SIGINT, 130, marks=slow),
        pytest.param(signal.SIGTERM, 143, marks=slow),
        (signal.SIGKILL, -9),
    ],
)
def test_a_signal_leaves_no_process_and_no_file(number, status):
    daemon = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    model("m", f"{daemon}; note('loading'); time.sleep(600)")
    with subprocess.Popen([*SHOAL, "check", "--load", "models"], process_group=0) as command:
        try:
            wait_for(notes, "the load")
            family = psutil.Process(command.pid).children(recursive=True)
            assert list(Path("scratch").iterdir())
            os.killpg(command.pid, number)
            assert command.wait(LIMIT_S) == status
        finally:
            command.kill()
    wait_for(lambda: not any(map(alive, family)), "the processes to end")
    assert list(Path("scratch").iterdir()) == []


@slow
def test_a_terminal_shows_which_model_is_loading(monkeypatch):
    model("m")
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([*SHOAL, "check", "--load", "models"], stdout=theirs, stderr=theirs):
        os.close(theirs)
        with suppress(OSError):  # The end of a terminal's output is an error.
            while select.select([ours], [], [], LIMIT_S)[0]:
                shown += os.read(ours, 65536)
    os.close(ours)
    assert b"loading models/m (1 of 1)" in shown and b"ok: models/m" in shown
