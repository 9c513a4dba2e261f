"""The real onnxruntime-gpu and cuda-bindings, on a machine where CUDA has no device."""

import re
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from shoal.errors import ShoalError
from shoal.workers.backends.onnx import accelerators, gpu_libraries, gpu_session, session
from tests.support.backends import onnx_model, write_model
from tests.support.fakes.libraries import fake_libraries
from tests.support.gpu.backends import GpuInstance
from tests.support.gpu.fake_driver import FakeGpus
from tests.support.server import Server, tensor

pytestmark = pytest.mark.gpu_wheel

FILES = {"1/model.onnx": onnx_model("g (float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }")}
X = tensor("x", "FP32", [1, 1], [3])
TENSORRT = (
    'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" }}}'
)


def add_model(repository, name, kind, more=""):
    config = f'backend: "onnxruntime" instance_group {{ kind: {kind} }} {more}'
    return write_model(repository / name, config, FILES)


def library(pattern):
    (path,) = Path(onnxruntime.__file__).with_name("capi").glob(pattern)
    return path.read_bytes()


@pytest.fixture
def listed_gpu(tmp_path):
    """An environment in which NVML lists a GPU that CUDA cannot find."""
    gpus = FakeGpus(tmp_path, cuda=False)
    gpus.add()
    return gpus.env


def test_only_the_gpu_wheel_is_installed():
    assert session.CUDA_PROVIDER in onnxruntime.get_available_providers()
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.distribution("onnxruntime")


def test_it_serves_on_the_cpu_and_refuses_a_gpu_instance(tmp_path, listed_gpu):
    add_model(tmp_path / "models", "cpu", "KIND_CPU", TENSORRT)
    add_model(tmp_path / "models", "gpu", "KIND_GPU")
    flags = "--model-control-mode=explicit", "--load-model=cpu"
    with Server(tmp_path / "models", *flags, env=listed_gpu) as server:
        assert server.infer("cpu", X).outputs == {"y": [-3]}
        error = server.post("/v2/repository/models/gpu/load").error
        assert re.search("cannot use the GPU: .*cudaError.*--cpu-fallback=true", error), error
        assert not server.ready("gpu")


def test_the_flag_that_the_refusal_names_runs_the_model(tmp_path, listed_gpu):
    add_model(tmp_path / "models", "gpu", "KIND_GPU", TENSORRT)
    with Server(tmp_path / "models", "--cpu-fallback=true", env=listed_gpu) as server:
        assert server.infer("gpu", X).outputs == {"y": [-3]}
        assert "model 'gpu' runs on the CPU: ONNX Runtime cannot use the GPU" in server.log


@pytest.mark.parametrize("more", ["", TENSORRT])
def test_its_silent_fall_to_the_cpu_is_caught(tmp_path, more):
    """The fake lets the load get as far as the real provider, whose libraries are not here."""
    model = add_model(tmp_path, "m", "KIND_GPU", more)
    with fake_libraries():
        with pytest.raises(ShoalError, match=r"libcublas.*shoal\[gpu,cuda\].*--cpu-fallback=true"):
            GpuInstance(model)
        assert GpuInstance(model, cpu_fallback=True).infer(x=np.float32([[3]]))["y"] == -3


def test_missing_tensorrt_is_named():
    with pytest.raises(ShoalError, match=r"needs the whole of TensorRT 10: libnvinfer\.so\.10"):
        gpu_libraries.load_tensorrt()
    provider = library("libonnxruntime_providers_tensorrt.so")
    assert all(name.encode() in provider for name in gpu_libraries._TENSORRT_LIBRARIES)


def test_the_option_names_and_values_are_in_the_real_libraries():
    """Only a machine with a GPU gets as far as parsing them, so this looks for their text."""
    place = ["device_id", "user_compute_stream"]
    values = ["kNextPowerOfTwo", "kSameAsRequested", "EXHAUSTIVE", "HEURISTIC", "DEFAULT", "Cuda"]
    for pattern, names in {
        "libonnxruntime_providers_cuda.so": [*accelerators.CUDA_OPTIONS, *place, *values],
        "onnxruntime_pybind11_state*": [
            *accelerators.TENSORRT_OPTIONS,
            *place,
            gpu_session.NO_WAIT,
        ],
    }.items():
        text = library(pattern)
        assert [name for name in names if name.encode() + b"\0" not in text] == []
    assert b"'trt_fp16_enable' should be 'True' or 'False'" in text
