"""NVIDIA's perf_analyzer finishes against Shoal, and the breakdown that it prints adds up."""

import shutil
from pathlib import Path

import pytest

from tests.support.server import Server
from tests.system.perf_analyzer.report import analyze

pytestmark = pytest.mark.perf_analyzer

REQUESTS = 200
CONCURRENCY = 4
PAUSE_US = 5000
SEQUENCE_LENGTH = 5
COMPUTE = "compute_input", "compute_infer", "compute_output"

SIGNATURE = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [16] }
output { name: "y" data_type: TYPE_FP32 dims: [16] }
"""
PYTHON = f"""
backend: "python"
instance_group {{ kind: KIND_CPU }}
parameters {{ key: "pause_us" value {{ string_value: "{PAUSE_US}" }} }}
"""
CONFIGS = {
    "batched": PYTHON + "dynamic_batching {}",
    "unbatched": PYTHON,
    "sequence": PYTHON + "sequence_batching { oldest { max_candidate_sequences: 8 } }",
    "decoupled": PYTHON + "model_transaction_policy { decoupled: true }",
    "ensemble": """
        platform: "ensemble"
        ensemble_scheduling {
          step {
            model_name: "batched" model_version: -1
            input_map { key: "x" value: "x" } output_map { key: "y" value: "between" }
          }
          step {
            model_name: "unbatched" model_version: 1
            input_map { key: "x" value: "between" } output_map { key: "y" value: "y" }
          }
        }""",
}
FORMS = {
    "http": ["-i", "http"],
    "grpc": ["-i", "grpc"],
    "stream": ["-i", "grpc", "--streaming"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        (root / name / "1").mkdir(parents=True)
        (root / name / "config.pbtxt").write_text(SIGNATURE + config)
        if name != "ensemble":
            shutil.copy(Path(__file__).parent / "models/pause.py", root / name / "1/model.py")
    with Server(root, "--allow-client-shm=true", "--frontends=2", grpc=True) as server:
        yield server


def run(server, form, model, *flags):
    url = server.url if form == "http" else server.grpc_url
    return analyze(
        "-u", url, "-m", model, f"--concurrency-range={CONCURRENCY}", *FORMS[form], *flags
    )


def run_counted(server, form, model, *flags):
    """Send REQUESTS requests, and hold the server's own statistics to the client's figures."""
    before = server.statistics(model)["inference_stats"]
    report = run(server, form, model, f"--request-count={REQUESTS}", *flags)
    after = server.statistics(model)["inference_stats"]
    count, ns = ({k: after[k][unit] - before[k][unit] for k in after} for unit in ("count", "ns"))
    assert report.requests == REQUESTS
    assert {count[part] for part in ("success", "queue", *COMPUTE)} == {REQUESTS}
    assert count["fail"] == 0
    parts_ns = sum(ns[part] for part in ("queue", *COMPUTE))
    assert parts_ns <= ns["success"] <= (report.latency_us + 1) * 1000 * REQUESTS

    # perf_analyzer starts to send before it first reads the statistics, so it may miss a few.
    assert 0 < report.server.requests <= REQUESTS
    assert report.server.latency_us * report.server.requests <= (report.latency_us + 1) * REQUESTS
    return report


def check_breakdown(model, batch_size=1):
    assert model.rows == model.requests * batch_size
    assert 0 < model.executions <= model.requests
    assert model.parts_us["compute infer"] >= PAUSE_US
    # The overhead is what is left over, and is printed as 0 where the other parts are too large.
    assert sum(model.parts_us.values()) <= model.latency_us


@pytest.mark.parametrize("form", FORMS)
def test_a_batched_model(server, form):
    check_breakdown(run_counted(server, form, "batched", "-b", "2").server, batch_size=2)


@pytest.mark.parametrize("form", ["http", "grpc"])
def test_waiting_for_a_busy_instance_counts_as_queueing(server, form):
    report = run_counted(server, form, "unbatched", "--async")
    check_breakdown(report.server)
    assert report.server.executions == report.server.requests
    assert report.server.parts_us["queue"] > 0


@pytest.mark.parametrize("form", FORMS)
def test_an_ensemble_lists_its_steps(server, form):
    before = {name: server.statistics(name)["inference_count"] for name in ("batched", "unbatched")}
    report = run_counted(server, form, "ensemble")
    assert report.steps.keys() == before.keys()
    for name, step in report.steps.items():
        check_breakdown(step)
        assert server.statistics(name)["inference_count"] - before[name] == REQUESTS
    assert report.server.rows == report.server.requests
    assert report.server.parts_us["compute"] >= 2 * PAUSE_US


@pytest.mark.parametrize("form", FORMS)
def test_a_sequence_model(server, form):
    lengths = f"--sequence-length={SEQUENCE_LENGTH}", "--sequence-length-variation=0"
    check_breakdown(run_counted(server, form, "sequence", *lengths).server)


def test_a_decoupled_model(server):
    check_breakdown(run_counted(server, "stream", "decoupled").server)


@pytest.mark.parametrize("form", FORMS)
def test_system_shared_memory(server, form):
    check_breakdown(run_counted(server, form, "batched", "--shared-memory=system").server)
    assert server.get("/v2/systemsharedmemory/status").json == []


@pytest.mark.parametrize("form", FORMS)
def test_measuring_in_windows_under_unbroken_load(server, form):
    windows = "--measurement-interval=400", "--stability-percentage=999"
    check_breakdown(run(server, form, "batched", *windows).server)
