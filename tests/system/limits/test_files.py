"""A repository's files at their largest, loaded beside a model that must go on serving."""

import json
import tarfile

import pytest

from shoal.config.pbtxt.parse import MAX_CONFIG_BYTES
from shoal.config.placement.instances import MAX_INSTANCES
from shoal.config.repository.source import MAX_LABELS_BYTES
from shoal.config.sections.steps import MAX_STEPS
from shoal.frontend.management.repository import MAX_UPLOADED_FILES
from shoal.workers.environments.archive import MAX_BYTES
from tests.support.backends import write_model
from tests.support.server import tensor, wait_for
from tests.support.servers import action_models
from tests.system.limits.capped_server import FULL_SIZE, MIB, capped_server, within

pytestmark = pytest.mark.slow

CONFIG = """backend: "identity"
input { name: "INPUT0" data_type: TYPE_FP32 dims: -1 }
output { name: "OUTPUT0" data_type: TYPE_FP32 dims: -1 label_filename: "labels" }
"""


def config_of_size(size_bytes):
    """Return a configuration of exactly this size, filled with parameters and then spaces."""
    count = (size_bytes - len(CONFIG)) // (25 if FULL_SIZE else 250)
    entries = "".join(f'parameters{{key:"{index:05}"}}\n' for index in range(count))
    return (CONFIG + entries).ljust(size_bytes)


def labels(size_bytes):
    line = b"a" * (2 if FULL_SIZE else 200) + b"\n"
    return (line * (size_bytes // len(line))).ljust(size_bytes, b"a")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    flags = ["--allow-model-upload=true", f"--environment-dir={folder / 'environments'}"]
    with capped_server(folder, *flags, datatypes=["UINT8"]) as server:
        yield server


def load(server, memory_bytes, config, labels=b"a"):
    wait_for(lambda: len(server.workers()) == 2, "an earlier test's worker to exit")
    write_model(server.folder / "models/large", config, {"1/.keep": "", "labels": labels})
    with within(server, memory_bytes):
        reply = server.post("/v2/repository/models/large/load")
        assert server.ready("large") == (reply.status == 200)
    assert server.post("/v2/repository/models/large/unload").status == 200
    return reply


def test_a_configuration_may_be_as_large_as_its_limit(server):
    assert load(server, 200 * MIB, config_of_size(MAX_CONFIG_BYTES)).status == 200
    assert "1 MiB" in load(server, 0, config_of_size(MAX_CONFIG_BYTES + 1)).error


def test_labels_may_be_as_large_as_their_limit(server):
    memory_bytes = (80 if FULL_SIZE else 16) * MAX_LABELS_BYTES
    assert load(server, memory_bytes, CONFIG, labels(MAX_LABELS_BYTES)).status == 200
    assert "16 MiB" in load(server, MAX_LABELS_BYTES, CONFIG, labels(MAX_LABELS_BYTES + 1)).error


@pytest.mark.parametrize("count", [MAX_INSTANCES + 1, 2**31 - 1])
def test_too_many_instances_start_no_worker(server, count):
    refusal = load(server, 0, CONFIG + action_models.instances(count))
    assert f"at most {MAX_INSTANCES} instances" in refusal.error
    assert len(server.workers()) == 2


def test_an_archive_that_is_too_large_fails_only_its_own_load(server):
    member = tarfile.TarInfo("vast")
    member.size = MAX_BYTES + 1
    config = """parameters { key: "EXECUTION_ENV_PATH"
        value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar" } }"""
    files = {"1/model.py": "", "env.tar": member.tobuf()}
    write_model(server.folder / "models/packed", action_models.SIGNATURE + config, files)
    with within(server, 0):
        assert "100 GiB" in action_models.load(server, "packed").error


def ensemble(count, source):
    """Return the configuration of an ensemble with `count` steps.

    Step n makes the tensor n from the tensor `source(n)`, and the last tensor is the output.
    """
    steps = "".join(
        f"""step {{ model_name: "UINT8" model_version: -1
            input_map {{ key: "INPUT0" value: "{source(index)}" }}
            output_map {{ key: "OUTPUT0" value: "{index}" }} }}"""
        for index in range(1, count + 1)
    )
    tensors = [("input", 0), ("output", count)]
    if source(count) == 0:
        tensors += [("output", index) for index in range(1, count)]
    lines = [
        f'{side} {{ name: "{name}" data_type: TYPE_UINT8 dims: -1 }}' for side, name in tensors
    ]
    return "\n".join([*lines, f'platform: "ensemble" ensemble_scheduling {{ {steps} }}'])


@pytest.mark.parametrize("source", [lambda index: index - 1, lambda _: 0], ids=["chain", "fan"])
def test_an_ensemble_may_have_as_many_steps_as_its_limit(server, source):
    refusal = load(server, 32 * MIB, ensemble(MAX_STEPS + 1, source))
    assert f"at most {MAX_STEPS} steps" in refusal.error
    write_model(server.folder / "models/long", ensemble(MAX_STEPS, source), {"1/.keep": ""})
    with within(server, 32 * MIB):
        assert action_models.load(server, "long").status == 200
        outputs = server.infer("long", tensor("0", "UINT8", [1], [7])).outputs
    assert outputs[str(MAX_STEPS)] == [7]
    action_models.unload(server, "long")


def upload(server, paths):
    signature = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"backend": "identity", "input": [{"name": "INPUT0", **signature}]}
    config["output"] = [{"name": "OUTPUT0", **signature}]
    files = {f"file:1/{path}": "YQ==" for path in paths}
    return action_models.load(server, "uploaded", config=json.dumps(config), **files)


def test_a_load_may_upload_as_many_files_as_its_limit(server):
    def stored():
        return sum(path.name.endswith(".part") for path in server.runtime_dir.rglob("*"))

    paths = [f"{index}.part" for index in range(MAX_UPLOADED_FILES + 1)]
    with within(server, 16 * MIB):
        refusal = upload(server, paths)
        assert (refusal.status, stored()) == (400, 0)
        assert upload(server, paths[1:]).status == 200
    assert f"{MAX_UPLOADED_FILES} files at most" in refusal.error
    assert stored() == MAX_UPLOADED_FILES
    action_models.unload(server, "uploaded")
