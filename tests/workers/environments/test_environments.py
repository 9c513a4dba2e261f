"""Models in environments of their own, on a real server."""

import json
import struct
from pathlib import Path

import pytest

from tests.support.backends import write_model
from tests.support.environments import make_environment, pack
from tests.support.server import Server, alive, tensor, wait_for

pytestmark = pytest.mark.slow

CONFIG = """
backend: "python"
input { name: "CODE" data_type: TYPE_STRING dims: [1] }
input { name: "HALF" data_type: TYPE_BF16 dims: [2] optional: true }
output { name: "VALUE" data_type: TYPE_STRING dims: [1] }
output { name: "SAME" data_type: TYPE_BF16 dims: [2] }
parameters { key: "EXECUTION_ENV_PATH" value { string_value: "%s" } }
"""
MODEL = """
import importlib.util, json, os, sys
import flavour, numpy
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        value = eval(pb.get_input_tensor_by_name(request, "CODE").as_numpy()[0])
        outputs = [pb.Tensor("VALUE", numpy.array([json.dumps(value)], object))]
        if half := pb.get_input_tensor_by_name(request, "HALF"):
            outputs.append(pb.Tensor.from_dlpack("SAME", half.to_dlpack()))
        return [pb.InferenceResponse(outputs)]
"""


def add_model(repository, name, environment, more=""):
    return write_model(repository / name, CONFIG % environment + more, {"1/model.py": MODEL})


def evaluate(server, model, code):
    reply = server.infer(model, tensor("CODE", "BYTES", [1], [code]), outputs=[{"name": "VALUE"}])
    return json.loads(reply.outputs["VALUE"][0])


def load(server, model, config=None):
    body = {"parameters": {"config": json.dumps(config)}} if config else {}
    return server.post(f"/v2/repository/models/{model}/load", body)


def unpacked(folder):
    return list(folder.glob("*/*/ready"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("environments")


@pytest.fixture(scope="module")
def server(home):
    repository = home / "models"
    sweet = make_environment(home / "sweet", flavour="NAME = 'sweet'")
    with (sweet / "bin/activate").open("a") as script:
        script.write("echo activating; export FROM_ACTIVATE='two words'\n")
    add_model(repository, "sweet", sweet)

    sour = make_environment(home / "sour", flavour="NAME = 'sour'", ml_dtypes="raise ValueError")
    twice = "instance_group { count: 2 }"
    folder = add_model(repository, "sour", "$$TRITON_MODEL_DIRECTORY/env.tar.gz", twice)
    pack(sour, folder / "env.tar.gz")

    flags = ["--model-control-mode=explicit", "--load-model=*", f"--environment-dir={home}/store"]
    with Server(
        repository, *flags, env={"PYTHONPATH": str(Path(pytest.__file__).parents[1])}
    ) as it:
        yield it


def test_two_models_have_conflicting_packages(server):
    assert evaluate(server, "sweet", "flavour.NAME") == "sweet"
    assert evaluate(server, "sour", "flavour.NAME") == "sour"


def test_a_model_uses_the_environments_python_and_numpy(server, home):
    prefix, numpy = evaluate(server, "sweet", "sys.prefix, numpy.__file__")
    assert prefix == str(home / "sweet")
    assert Path(numpy).is_relative_to(prefix)


def test_the_servers_other_packages_are_out_of_reach(server):
    code = "[name for name in ('falcon', 'pytest', 'psutil') if importlib.util.find_spec(name)]"
    assert evaluate(server, "sweet", code) == []


def test_the_environment_is_activated(server, home):
    variables = evaluate(server, "sweet", "dict(os.environ)")
    assert variables["FROM_ACTIVATE"] == "two words"
    assert variables["PATH"].startswith(f"{home}/sweet/bin:")
    assert variables["LD_LIBRARY_PATH"].split(":")[0] == f"{home}/sweet/lib"


def test_a_worker_stays_the_process_that_the_scheduler_started(server):
    assert evaluate(server, "sweet", "os.getpid()") in [each.pid for each in server.workers()]


def test_instances_share_one_unpacking(server):
    assert server.log.count("/sour/env.tar.gz into") == 1


def test_without_ml_dtypes_bf16_still_passes_through(server):
    assert evaluate(server, "sweet", "'ml_dtypes' in sys.modules")
    assert not evaluate(server, "sour", "'ml_dtypes' in sys.modules")
    data = struct.pack("<2H", 0x3F80, 0xC000)
    half = {"name": "HALF", "datatype": "BF16", "shape": [2], "parameters": {"binary_data_size": 4}}
    inputs = [tensor("CODE", "BYTES", [1], ["0"]), half]
    header = json.dumps({"inputs": inputs, "outputs": [{"name": "SAME"}]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    assert server.post("/v2/models/sour/infer", header + data, headers).outputs == {"SAME": [1, -2]}


def test_a_changed_archive_is_unpacked_again_on_reload(server, home):
    archive = home / "shared.tar.gz"
    add_model(home / "models", "changing", archive)
    for name in ("old", "newer"):
        pack(make_environment(home / name, flavour=f"NAME = {name!r}"), archive)
        assert load(server, "changing").status == 200
        assert evaluate(server, "changing", "flavour.NAME") == name


def test_an_override_may_keep_the_environment_but_not_change_it(server, home):
    config = server.get("/v2/models/sweet/config").json
    assert load(server, "sweet", config).status == 200
    config["parameters"]["EXECUTION_ENV_PATH"]["string_value"] = str(home / "sour")
    assert "needs --allow-model-upload" in load(server, "sweet", config).error
    assert evaluate(server, "sweet", "flavour.NAME") == "sweet"


def other_python(root, version):
    """Stands in for a Python of another version, as far as being asked what it has."""
    info = json.dumps({"version": version, "abi": "other", "modules": ["numpy"]})
    write_model(root, "", {"bin/python": f"#!/bin/sh\necho '{info}'"})
    (root / "bin/python").chmod(0o700)


FAULTS = {
    "absent": (lambda root: None, "there is no such folder or archive"),
    "empty": (Path.mkdir, "it has no bin/python"),
    "text": (lambda root: root.write_text("hello"), "it is not a complete tar archive"),
    "bare": (lambda root: make_environment(root, numpy=False), "it lacks numpy; run its bin/"),
    "broken": (
        lambda root: make_environment(root, msgspec="raise ImportError('too old')"),
        "a worker cannot start in it: ImportError: too old",
    ),
    "ancient": (lambda root: other_python(root, [3, 8]), "has Python 3.8, and a worker needs 3.11"),
    "future": (lambda root: other_python(root, [3, 99]), "pip install msgspec posix-ipc"),
    "incomplete": (make_environment, "1/model.py, line 3: ModuleNotFoundError: No module named"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_failed_load_names_what_is_missing(server, home, name):
    prepare, expected = FAULTS[name]
    prepare(home / name)
    add_model(home / "models", name, home / name)
    error = load(server, name).error
    assert expected in error
    assert str(home) not in error


def test_workers_die_with_the_scheduler_and_its_successor_cleans_up(tmp_path):
    archive = pack(make_environment(tmp_path / "env", flavour=""), tmp_path / "env.tar.gz")
    add_model(tmp_path / "models", "m", archive)
    store = tmp_path / "store"
    arguments = (tmp_path / "models", f"--environment-dir={store}")

    with Server(*arguments, folder=tmp_path / "run") as first:
        (worker,) = first.workers()
        worker.suspend()  # Only the lifeline can end it now.
        first.process.kill()
        wait_for(lambda: not alive(worker), "the worker's death")
    (left,) = unpacked(store)
    (left / "stale").touch()

    with Server(*arguments, folder=tmp_path / "run") as second:
        assert [(each / "stale").exists() for each in unpacked(store)] == [False]
        second.process.terminate()
        second.process.wait()
    assert list(store.iterdir()) == []
