"""The GPU's path, with tensors on the CPU and a record in place of `torch.cuda`'s calls."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest

from shoal.config.devices import GpuDevice as Gpu
from shoal.config.model import InstanceSpec
from shoal.ipc.shm.segments import SegmentMapping
from shoal.testing import ShoalError
from tests.support.model_files.torch_models import scripted
from tests.workers.backends.pytorch.configs import inputs, outputs

pytestmark = pytest.mark.torch

ON_GPU = InstanceSpec("m_0", "GPU", devices=(Gpu("GPU-a", 0),))
ON_TWO = InstanceSpec("m_0", "MODEL", devices=(Gpu("GPU-a", 0), Gpu("GPU-b", 1)))


@pytest.fixture
def open_device():
    from shoal.workers.backends.pytorch.device import open_device

    return open_device


@pytest.fixture
def cuda(torch, monkeypatch):
    """Each function is held to the signature of the real one."""
    cuda = SimpleNamespace(calls=[], status=0)
    calls = cuda.calls

    @contextmanager
    def stream(chosen):
        calls.append(("enter", chosen))
        yield
        calls.append("leave")

    def event(blocking):
        return SimpleNamespace(
            record=lambda stream: calls.append(("record", stream)),
            synchronize=lambda: calls.append("sleep" if blocking else "spin"),
        )

    def create_blocking_stream(address):
        ctypes.c_void_p.from_address(address).value = 0x5000
        return 0

    runtime = SimpleNamespace(
        cudaStreamCreate=create_blocking_stream,
        cudaHostRegister=lambda address, size, flags: calls.append(("pin", size)) or cuda.status,
        cudaHostUnregister=lambda address: calls.append("unpin") or 0,
        cudaError=int,
        cudaGetErrorString=lambda status: "not supported",
    )
    for name, fake in {
        "is_available": lambda: True,
        "stream": stream,
        "empty_cache": lambda: calls.append("clean"),
        "cudart": lambda: runtime,
        "device_count": lambda: 2,
        "memory_reserved": lambda index: index * 512,
        "current_stream": lambda index: f"default of {index}",
    }.items():
        monkeypatch.setattr(
            torch.cuda, name, create_autospec(getattr(torch.cuda, name), side_effect=fake)
        )
    monkeypatch.setattr(torch.cuda, "ExternalStream", {0x5000: "own"}.__getitem__)
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "_cudart", runtime)
    monkeypatch.setattr(torch, "ones", lambda size, device: calls.append("kernel"))
    return cuda


def pieces_in_a_segment():
    segment = SegmentMapping(-1, 4096)
    segment[1:25] = np.arange(6, dtype=np.float32).tobytes()
    view = memoryview(segment).toreadonly()
    return [np.ndarray((2, 2), np.float32, view[1:17]), np.ndarray((1, 2), np.float32, view[17:25])]


@pytest.mark.parametrize("instance", [ON_GPU, ON_TWO])
def test_a_gpu_that_torch_cannot_use_is_refused_unless_it_may_fall_back(
    torch, open_device, monkeypatch, caplog, instance
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ShoalError, match=r"is to run on a GPU, .*--cpu-fallback=true"):
        open_device(instance, False)
    assert open_device(instance, False, cpu_fallback=True).name == "cpu"
    assert "this instance runs on the CPU: torch" in caplog.text


def test_a_segment_is_pinned_once_and_each_batch_ends_in_a_sleep(cuda, open_device):
    device, pieces = open_device(ON_GPU, False), pieces_in_a_segment()
    for _ in range(2):
        with device.working():
            tensor = device.fetch(device.gather(pieces, "cpu"))
    device.close()
    assert (device.name, tensor.tolist()) == ("cuda:0", [[0, 1], [2, 3], [4, 5]])
    enter, end = ("enter", "own"), [("record", "own"), "sleep", "leave"]
    assert cuda.calls == [enter, ("pin", 4096), *end, enter, *end, "unpin"]


def test_a_batch_that_fails_is_waited_for_too(cuda, open_device):
    with pytest.raises(ZeroDivisionError), open_device(ON_GPU, False).working():
        raise ZeroDivisionError
    assert cuda.calls[-1] == "sleep"


def test_a_failure_to_pin_is_cleared_and_the_copy_still_made(cuda, open_device, caplog):
    cuda.status = 801
    tensor = open_device(ON_GPU, False).gather(pieces_in_a_segment(), "cpu")
    assert (tensor.sum(), cuda.calls) == (15, [("pin", 4096), "kernel"])
    assert "copies will be slower: not supported (801)" in caplog.text


def test_the_cache_is_cleaned_when_asked(cuda, open_device):
    with open_device(ON_GPU, True).working():
        pass
    assert cuda.calls[-3:] == ["sleep", "leave", "clean"]


def test_kind_model_waits_for_the_gpus_that_it_uses(cuda, open_device):
    device = open_device(ON_TWO, False)
    with device.working():
        device.gather(pieces_in_a_segment(), "cpu")
    assert device.name is None
    assert cuda.calls == [("enter", None), ("record", "default of 1"), "sleep", "leave"]


def test_kind_model_without_a_gpu_runs_on_the_cpu(load):
    config = inputs("x") + outputs("y") + "instance_group { kind: KIND_MODEL }"
    model = load(scripted("def forward(self, x):\n    return -x\n"), config)
    assert model.infer({"x": [1]})["y"] == [-1]
