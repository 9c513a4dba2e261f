"""Probes, which check NVML's view first and then run a real child process on the test libcuda."""

import psutil
import pytest

from shoal.ipc.messages.gpu_monitor import DeviceFault, DeviceProbed, ProbeDevice
from shoal.workers.gpu_monitor.probes import MAX_RUNNING, ProbeRunner
from tests.support.gpu.fake_driver import (
    DEVICE_UNAVAILABLE,
    HANG,
    LAUNCH_FAILED,
    NO_JIT,
    OUT_OF_MEMORY,
    FakeGpus,
)
from tests.support.gpu.monitor_rig import MonitorRig
from tests.support.server import wait_for


@pytest.fixture
def gpus(tmp_path):
    return FakeGpus(tmp_path)


def test_only_a_device_that_fails_to_compute_is_conclusively_bad(gpus):
    cases = {
        gpus.add(): ("", True),
        gpus.add(cuModuleLoadData=NO_JIT): ("", True),
        gpus.add(corrupts=1): ("it computed a wrong result", True),
        gpus.add(cuCtxSynchronize=LAUNCH_FAILED): (
            "cuCtxSynchronize gave CUDA_ERROR_LAUNCH_FAILED",
            True,
        ),
        gpus.add(cuMemAlloc_v2=OUT_OF_MEMORY): (
            "cuMemAlloc_v2 gave CUDA_ERROR_OUT_OF_MEMORY",
            False,
        ),
        gpus.add(cuDevicePrimaryCtxRetain=DEVICE_UNAVAILABLE): (
            "cuDevicePrimaryCtxRetain gave CUDA_ERROR_DEVICE_UNAVAILABLE",
            False,
        ),
    }
    with MonitorRig(gpus) as rig:
        assert {gpu: rig.probe(gpu) for gpu in cases} == cases
        assert gpus.noted("inits") == list(cases)
        assert rig.probe("GPU-other") == ("NVML does not list it", True)


def test_a_lasting_condition_fails_a_probe_only_if_its_class_is_quarantine(gpus):
    gpu = gpus.add(celsius=95, remap_pending=1)
    (one,) = gpus.partition(gpus.add(celsius=95), ["7g.80gb"])
    with MonitorRig(gpus, gpu_health=("temperature=quarantine",)) as rig:
        assert rig.probe(gpu) == rig.probe(one) == ("it is at 95 °C, and the limit is 89 °C", True)
        assert gpus.noted("inits") == []
        gpus.set(gpu, celsius=60)
        assert rig.probe(gpu) == ("", True)


def test_a_gpu_in_mig_mode_is_judged_by_the_slices_that_the_server_sees(gpus):
    gpu, foreign = gpus.add(), gpus.add()
    good, bad, _ = gpus.partition(gpu, ["1g.10gb"] * 3)
    gpus.set(bad, corrupts=1)
    with MonitorRig(gpus, env={"CUDA_VISIBLE_DEVICES": f"{good},{bad}"}) as rig:
        assert rig.probe(gpu) == ("", True)
        assert rig.take(DeviceProbed) == DeviceProbed(bad, "it computed a wrong result")
        assert rig.probe(foreign) == ("", False)
        assert gpus.noted("inits") == [good, bad]
        gpus.set(good, corrupts=1)
        assert rig.probe(gpu) == ("it computed a wrong result", True)


def test_without_libcuda_nvml_alone_decides(tmp_path):
    gpus = FakeGpus(tmp_path, cuda=False)
    sound, broken = gpus.add(), gpus.add(remap_failed=1)
    (tmp_path / "libcuda.so.1").touch()  # Hides the machine's own, if it has one.
    path = f"{tmp_path}:{gpus.env['LD_LIBRARY_PATH']}"
    with MonitorRig(gpus, env={"LD_LIBRARY_PATH": path}) as rig:
        assert rig.probe(sound) == ("", False)
        assert rig.probe(broken) == ("a row of its memory could not be remapped", True)


def test_a_hung_probe_holds_nothing_up_and_is_ended(gpus):
    stuck = gpus.add(cuInit=HANG)
    with MonitorRig(gpus, gpu_timeout_secs=0.2) as rig:
        rig.send(ProbeDevice(stuck))
        assert rig.take(DeviceProbed) == DeviceProbed(stuck, "it computed nothing in 0.8 s")
        wait_for(lambda: not psutil.Process(rig.process.pid).children(), "the child's end")


def test_a_success_from_before_the_last_fault_is_not_reported(gpus):
    gpu, other = gpus.add(cuInit=HANG), gpus.add()
    with MonitorRig(gpus) as rig:
        rig.send(*[ProbeDevice(gpu)] * 50)
        wait_for(lambda: gpus.noted("hangs"))
        gpus.xid(gpu, 95)
        rig.take(DeviceFault)
        assert rig.probe(other) == ("", True)
        gpus.fail("cuInit", 0, gpu)
        wait_for(lambda: not psutil.Process(rig.process.pid).children(), "the child's end")
        gpus.set(gpu, corrupts=1)
        assert rig.probe(gpu) == ("it computed a wrong result", True)
        assert gpus.noted("inits") == [gpu, other, gpu]


def test_probes_are_few_at_a_time_and_spaced_for_each_device():
    probes, uuids = ProbeRunner(gap_s=3600, limit_s=1), [f"GPU-{index}" for index in range(6)]
    answered = []
    for expected in uuids[:MAX_RUNNING], uuids[MAX_RUNNING:], []:
        for uuid in uuids * 3:
            probes.ask(uuid)
        assert probes.due() == expected
        for uuid in expected:
            probes.begin(uuid, [])
        answered += [answer.uuid for answer in probes.collect()]
    assert answered == uuids
