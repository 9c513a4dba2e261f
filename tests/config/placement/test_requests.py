"""What a scan makes of a model's instance groups, and of its files for each kind of GPU."""

from types import SimpleNamespace

import pytest

from shoal.config.model import InstanceSpec, PlacementRequest, SliceChoice
from shoal.config.placement import requests
from shoal.config.repository.model_files import with_own_file
from shoal.config.repository.source import read_source
from shoal.errors import ConfigError
from tests.support.configs import parameter
from tests.support.gpu.inventories import EXCLUSIVE, LARGE, SMALL, gpu, group, mig, scanned, uuid

CPU, GPU, MODEL = (group(f"kind: KIND_{kind}") for kind in ("CPU", "GPU", "MODEL"))
TWO_SMALL, ALL_LARGE = (SliceChoice(SMALL, 2),), (SliceChoice(LARGE),)


@pytest.mark.parametrize(
    ("backend", "config", "expected"),
    [
        ("python", "", [PlacementRequest("AUTO")]),
        (
            "python",
            CPU + GPU + MODEL + group(""),
            [*map(PlacementRequest, ["CPU", "GPU", "MODEL", "AUTO"])],
        ),
        ("tensorrt", "", [PlacementRequest("GPU")]),
        ("identity", "", [PlacementRequest("CPU")]),
        ("fil", "", [PlacementRequest("CPU")]),
        ("openvino", "", [PlacementRequest("CPU")]),
        ("identity", GPU + group("gpus: 1"), [PlacementRequest("GPU"), PlacementRequest("AUTO")]),
        ("identity", mig("1g.10gb:2"), [PlacementRequest("AUTO", TWO_SMALL)]),
        (
            "python",
            CPU + MODEL + mig("1g.10gb:2"),
            [PlacementRequest("CPU"), PlacementRequest("MODEL", TWO_SMALL)],
        ),
        (
            "python",
            mig(" MIG-1G.10GB : 2, 3g.40gb"),
            [PlacementRequest("AUTO", TWO_SMALL + ALL_LARGE)],
        ),
        ("python", mig(uuid("a").upper()), [PlacementRequest("AUTO", (SliceChoice(uuid("a")),))]),
        (
            "python",
            mig("MIG-GPU-0f-A1/7/0"),
            [PlacementRequest("AUTO", (SliceChoice("MIG-GPU-0f-A1/7/0"),))],
        ),
        ("python", mig("1c.3g.40gb"), [PlacementRequest("AUTO", (SliceChoice("1c.3g.40gb"),))]),
        ("python", mig("1g.10gb+me"), [PlacementRequest("AUTO", (SliceChoice("1g.10gb+me"),))]),
        (
            "python",
            group('profile: "MIG-3g.40gb"') + GPU + CPU + mig("1g.10gb:2") + EXCLUSIVE,
            [
                PlacementRequest("AUTO", ALL_LARGE, True),
                PlacementRequest("GPU", TWO_SMALL, True),
                PlacementRequest("CPU"),
            ],
        ),
        (
            "tensorrt",
            group('profile: ["1", "MIG-3g.40gb", "0"]'),
            [PlacementRequest("GPU", ALL_LARGE, profiles=("1", "0"))],
        ),
    ],
)
def test_each_group_has_a_placement_request(backend, config, expected):
    assert list(scanned(config, backend=backend).placement_requests) == expected


@pytest.mark.parametrize(
    ("backend", "config", "expected"),
    [
        ("tensorrt", CPU, "2:18: TensorRT runs each instance on one GPU, so it cannot have KIND_C"),
        ("tensorrt", MODEL, "cannot have KIND_MODEL"),
        ("python", group("kind: KIND_CPU gpus: 0"), "a group of KIND_CPU names GPUs"),
        ("python", group('kind: KIND_CPU profile: "MIG-1g.5gb"'), "KIND_CPU names MIG slices"),
        ("python", group('profile: "0"'), "only TensorRT models have optimisation profiles"),
        ("python", group('profile: "1g.10gb"'), 'a MIG slice is written as "MIG-3g.40gb"'),
        ("python", group('profile: "MIG-big"'), "name each slice by its profile"),
        ("python", CPU + mig(SMALL), "shoal.mig applies to no instance group"),
        ("python", group('profile: "MIG-3g.40gb"') + mig(SMALL), "applies to no instance group"),
        ("python", GPU + EXCLUSIVE, "this one names none"),
        ("python", mig(SMALL) + parameter("shoal.mig_exclusive", "2"), 'use "true" or "false"'),
        ("python", mig(""), "name each slice by its profile"),
        ("python", mig("MIG-aaaaaaaa"), "by its whole UUID"),
        ("python", mig("MIG-3g"), "name each slice by its profile"),
        ("python", mig("1g.10gb:0"), "a number of slices from 1"),
        ("python", mig("1g.10gb,1g.10gb"), "name 1g.10gb only once"),
        ("python", mig(uuid("a") + ":2"), "a UUID is one slice"),
        ("python", parameter("shoal.migs", SMALL), "did you mean 'shoal.mig'?"),
        ("python", 'cc_model_filenames { key: "8.0" }', "no file is named for '8.0'"),
        ("python", 'cc_model_filenames { key: "8.0" value: "../../x" }', "outside the model's"),
    ],
)
def test_a_placement_request_that_makes_no_sense_is_an_error_with_a_hint(backend, config, expected):
    reason = scanned(config, backend=backend).reason
    assert expected in reason
    assert "help: " in reason


@pytest.mark.parametrize(
    ("backend", "packages", "expected"),
    [
        ("onnxruntime", {"onnxruntime": "1.23"}, "install Shoal's extra `gpu`"),
        ("onnxruntime", {"onnxruntime-gpu": "1.23"}, ""),
        ("onnxruntime", {}, ""),
        ("pytorch", {"torch": "2.13.0+cpu"}, "torch 2.13.0+cpu is built for the CPU only"),
        ("pytorch", {"torch": "2.13.0+cu130"}, ""),
        ("tensorflow", {"tensorflow-cpu": "2.22"}, "TensorFlow is installed for the CPU only"),
        ("tensorflow", {"tensorflow": "2.22"}, ""),
        ("python", {"torch": "2.13.0+cpu", "onnxruntime": "1.23"}, ""),
    ],
)
def test_a_cpu_only_library_is_the_reason_for_using_no_gpu(
    monkeypatch, backend, packages, expected
):
    found = {name: SimpleNamespace(version=version) for name, version in packages.items()}
    monkeypatch.setattr(requests, "_installed", found.get)
    on_gpu, on_cpu = scanned(GPU + CPU, backend=backend).placement_requests
    assert expected in (on_gpu.no_gpu_reason or "")
    assert bool(on_gpu.no_gpu_reason) == bool(expected)
    assert not on_cpu.no_gpu_reason


@pytest.fixture
def read(tmp_path):
    def read(config, *files):
        for name in files:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            with (tmp_path / name).open("a") as file:
                file.write("more")
        (tmp_path / "config.pbtxt").write_text(f'backend: "python"\n{config}')
        return read_source("m", tmp_path, shown_as=tmp_path)

    return read


def by_capability(**files):
    entry = 'cc_model_filenames {{ key: "{}" value: "{}" }}\n'.format
    return "".join(entry(key, f"{name}.py") for name, key in files.items())


def test_slices_and_sending_ahead_change_without_new_fingerprints(read):
    before = read("", "1/model.py")
    after = read(mig(SMALL) + EXCLUSIVE + parameter("shoal.send_ahead", "off"))
    assert (before.options.send_ahead, after.options.send_ahead) == (None, False)
    assert before.fingerprints == after.fingerprints


def test_files_for_gpus_are_checked(read):
    config = by_capability(ampere="8.0", hopper="90")
    assert "model file missing: 2/model.py" in read(config, "2/other").reason
    wrong_key, missing = read(config, "2/ampere.py").warnings
    assert "no GPU has the compute capability '90'" in wrong_key
    assert "model file missing: 2/hopper.py" in missing


@pytest.mark.parametrize(
    ("kind", "capability", "has_default", "expected"),
    [
        ("GPU", "8.0", False, "ampere.py"),
        ("GPU", "7.5", True, "model.py"),
        ("MODEL", "8.0", True, "model.py"),
        ("GPU", "9.0", True, "model file missing: 1/hopper.py, for compute capability 9.0"),
        ("GPU", "7.5", False, "1/model.py, for compute capability 7.5, which cc_model_filenames"),
        ("CPU", None, False, "1/model.py, for KIND_CPU, which cc_model_filenames does not cover"),
    ],
)
def test_an_instance_loads_the_file_for_its_gpu(
    read, tmp_path, kind, capability, has_default, expected
):
    files = ["1/ampere.py", *["1/model.py"] * has_default]
    config = read(by_capability(ampere="8.0", hopper="9.0"), *files).config
    instance = InstanceSpec("m_0", kind, devices=(gpu(0, capability),) if capability else ())
    if " " in expected:
        with pytest.raises(ConfigError, match=expected):
            with_own_file(config, instance, tmp_path / "1")
    else:
        assert with_own_file(config, instance, tmp_path / "1")["default_model_filename"] == expected
