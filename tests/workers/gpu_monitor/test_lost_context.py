"""A worker whose CUDA context is lost is replaced, and one that merely fails is not."""

import pytest

from shoal.config.model import InstanceSpec
from shoal.workers.process.fatal_errors import diagnose_fatal_error
from tests.support.configs import parameter
from tests.support.gpu.fake_driver import HANG, FakeGpus
from tests.support.server import Server, wait_for
from tests.workers.gpu_monitor.doublers import healthy, listed, metric, place, send, write_doublers

ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }"


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    gpus = FakeGpus(tmp_path_factory.mktemp("machine"))
    for _ in range(3):
        gpus.add()
    return gpus


@pytest.fixture(scope="module")
def server(gpus, tmp_path_factory):
    repository = write_doublers(
        tmp_path_factory.mktemp("models"),
        plain=ON_GPU,
        streaming=ON_GPU + "model_transaction_policy { decoupled: true }",
        cpu="instance_group { kind: KIND_CPU }",
        wordy="instance_group { kind: KIND_MODEL }" + parameter("without_cuda", ""),
    )
    env = gpus.env | {"CUDA_VISIBLE_DEVICES": f"{gpus.uuids[2]},{gpus.uuids[0]}"}
    with Server(repository, "--gpu-probe-secs=0", "--allow-gpu-metrics=false", env=env) as server:
        yield server


def test_gpus_are_counted_as_the_servers_own_variable_lists_them(server, gpus):
    first, unseen, last = gpus.uuids
    assert place(server, "plain")["uuid"] == last
    assert place(server, "wordy")["uuid"] == f"{last},{first}"
    assert [one["number"] for one in listed(server).values()] == [1, None, 0]
    assert healthy(server, first) and metric(server, "shoal_gpu_healthy", unseen) is None
    assert not [name for name in server.metrics() if name.startswith(("nv_gpu", "nv_energy"))]


def test_after_a_sticky_error_the_worker_is_replaced_and_meanwhile_not_ready(server, gpus):
    """Triton's issue 3627: there, every later request fails while the model says it is ready."""
    before = place(server, "plain")
    gpus.fail("cuInit", HANG, before["uuid"])  # Holds the replacement in its `initialize`.
    reply = send(server, "plain", "sticky")
    assert reply.status == 500
    assert "(CUDA_ERROR_ILLEGAL_ADDRESS): RuntimeError: the kernel gave 700" in reply.error
    wait_for(lambda: not server.ready("plain"), "readiness to fall")
    assert server.ready(), "one request took the whole server out of service"
    gpus.fail("cuInit", 0, before["uuid"])
    wait_for(lambda: server.ready("plain"), "the new worker")
    assert place(server, "plain")["pid"] != before["pid"]
    assert healthy(server, before["uuid"])


def test_an_error_that_leaves_the_context_sound_costs_no_worker_whatever_it_says(server, gpus):
    before, asked = place(server, "plain"), len(gpus.noted("synchronizations"))
    assert send(server, "plain", "return words").error.startswith("CUDA error: an illegal")
    assert len(gpus.noted("synchronizations")) > asked
    assert place(server, "plain") == before


@pytest.mark.parametrize(("model", "order"), [("cpu", "sticky return"), ("wordy", "return words")])
def test_a_returned_error_is_judged_by_the_context_or_else_by_its_words(server, model, order):
    before = place(server, model)
    assert send(server, model, "return").error == "it went wrong"
    assert place(server, model) == before
    assert "its CUDA context is lost" in send(server, model, order).error
    wait_for(lambda: server.ready(model), "the new worker")
    assert place(server, model)["pid"] != before["pid"]


def test_an_error_sent_through_a_stream_is_judged_too(server):
    def generate(order):
        return server.post("/v2/models/streaming/generate", {"X": 4, "order": order})

    before = generate("").json
    assert generate("return").error == "it went wrong"
    assert generate("").json == before
    assert "(CUDA_ERROR_ILLEGAL_ADDRESS): it went wrong" in generate("sticky return").error
    wait_for(lambda: server.ready("streaming"), "the new worker")
    after = generate("").json
    assert after["Y"] == 8 and after["PLACE"] != before["PLACE"]


def test_with_probes_off_only_an_operator_ends_a_quarantine(server, gpus):
    gpu = gpus.uuids[0]
    gpus.xid(gpu, 48)
    wait_for(lambda: not server.ready("wordy"), "the quarantine")
    assert server.ready("plain")
    wrong = server.command("gpus", "--restore=5")
    assert wrong.returncode == 1 and "'5' names 0 devices" in wrong.stderr
    assert not healthy(server, gpu)
    restored = listed(server, "--restore=1")[gpu]
    assert (restored["quarantine"], restored["faults"]) == ("", {"xid48": 1})
    wait_for(server.ready, "the new worker")


@pytest.mark.parametrize(
    ("error", "sticky"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", True),
        ("CUDA failure 700: an illegal memory access was encountered ; GPU=0", True),
        ("CUDARuntimeError: cudaErrorLaunchFailure", True),
        ("CUDADriverError: CUDA_ERROR_ECC_UNCORRECTABLE", True),
        ("OutOfMemoryError: CUDA out of memory", False),
        ("cudaErrorLaunchOutOfResources: too many resources requested for launch", False),
    ],
)
def test_without_a_context_the_words_count_but_never_for_a_cpu_instance(error, sticky):
    found = diagnose_fatal_error(["another request's error", error], InstanceSpec("m_0", "GPU"))
    assert (found and found.reason) == (f"its CUDA context is lost: {error}" if sticky else None)
    assert diagnose_fatal_error([error], InstanceSpec("m_0", "CPU")) is None
