"""The paths that a load request's configuration may name."""

import json

import pytest

from shoal.config.model import Override
from shoal.config.repository.overrides import restrict_override
from tests.config.repositories import ReadableRepository


def extension(path):
    written = {"backend": "openvino", "parameters": {"CPU_EXTENSION_PATH": {"string_value": path}}}
    text = f'parameters {{ key: "CPU_EXTENSION_PATH" value {{ string_value: "{path}" }} }}'
    return written, f'backend: "openvino" {text}'


def accelerator(key, path):
    entry = {"name": "tensorrt", "parameters": {key: path}}
    written = {"optimization": {"execution_accelerators": {"gpu_execution_accelerator": [entry]}}}
    pair = f'parameters {{ key: "{key}" value: "{path}" }}'
    text = f'gpu_execution_accelerator {{ name: "tensorrt" {pair} }}'
    return written, f"optimization {{ execution_accelerators {{ {text} }} }}"


def naming(key, path):
    return extension(path) if key == "CPU_EXTENSION_PATH" else accelerator(key, path)


@pytest.fixture
def load(tmp_path):
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/1/model.onnx").touch()
    repository = ReadableRepository([str(tmp_path)])

    def load(override, on_disk=""):
        (tmp_path / "m/config.pbtxt").write_text(on_disk)
        return restrict_override(
            repository.read("m", Override(json.dumps(override))), repository.read
        )

    return load


@pytest.mark.parametrize(
    "key", ["CPU_EXTENSION_PATH", "trt_extra_plugin_lib_paths", "trt_engine_cache_path"]
)
def test_an_override_may_keep_a_path_but_not_add_or_change_one(load, key):
    override, same = naming(key, "ours")
    assert load(override, same).config["name"] == "m"
    for on_disk in ("", naming(key, "theirs")[1], "broken {"):
        assert f"changes {key} needs --allow-model-upload=true" in load(override, on_disk).reason


def test_an_override_may_tune_an_accelerator(load):
    assert load(accelerator("precision_mode", "FP16")[0]).backend == "onnxruntime"
