"""A server whose processes have a cap on memory, and a check of how much they grow."""

import os
import resource
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.backends import write_model
from tests.support.peak_memory import peak_bytes, reset_peak
from tests.support.server import in_thread, stopping_callers, tensor
from tests.support.servers.frontend_models import serving
from tests.support.servers.openai_models import populate

MIB = 1 << 20
# At full size, bodies are as large as the server's default allows, and the tests take minutes.
FULL_SIZE = bool(os.environ.get("SHOAL_FULL_SIZE"))
BODY_BYTES = (64 if FULL_SIZE else 17) * MIB  # The server's limit.
FILL_BYTES = BODY_BYTES - 1000 if FULL_SIZE else 2 * MIB  # Size of slow-to-decode bodies.
PROCESS_CAP_BYTES = 4 << 30  # Enforced by the kernel, so a failing test spares the machine.
CAPPED = ["prlimit", f"--data={PROCESS_CAP_BYTES}"]
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # Or the cap would count its buffers for each core.
NOISE_BYTES = 16 * MIB
NEW_HELPER_BYTES = 48 * MIB  # About what a codec helper takes before its first job.

_IDENTITY = """backend: "identity"
input {{ name: "INPUT0" data_type: TYPE_{0} dims: -1 }}
output {{ name: "OUTPUT0" data_type: TYPE_{0} dims: -1 }}
"""
_IDENTITIES = {"UINT8": "UINT8", "INT64": "INT64", "FP16": "FP16", "BYTES": "STRING"}
_EVALUATOR = """backend: "python"
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: 1 }
output { name: "zeros" data_type: TYPE_UINT8 dims: -1 }
"""
EVALUATORS = {
    "evaluator": "",
    "streamer": "model_transaction_policy { decoupled: true }",
    "cached": "response_cache { enable: true }",
    "stateful": """sequence_batching {
        max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 100 }
        state { input_name: "old" output_name: "new" data_type: TYPE_UINT8 dims: -1 } }""",
}


@contextmanager
def capped_server(folder, *flags, datatypes=(), text_models=False, evaluators=()):
    """Start a server whose processes have a cap on memory.

    It serves `gated`, the `EVALUATORS` that `evaluators` names, and for each of `datatypes` a model
    of that name that echoes it. `text_models` adds the models for OpenAI's routes.
    """
    models = folder / "models"
    for name in datatypes:
        write_model(models / name, _IDENTITY.format(_IDENTITIES[name]), {"1/.keep": ""})
    for name in evaluators:
        source = (Path(__file__).parent / "models/evaluator.py").read_text()
        write_model(models / name, _EVALUATOR + EVALUATORS[name], {"1/model.py": source})
    names = ["gated", *datatypes, *evaluators]
    if text_models:
        populate(models)
        names += ["measurer", "writer"]
    flags += ("--model-control-mode=explicit", *(f"--load-model={name}" for name in names))
    flags += (f"--http-max-input-size={BODY_BYTES}",)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Some tests open thousands.
    options = {"launcher": CAPPED, "env": ONE_THREAD, "grpc": True}
    with serving(folder, ["gated"], *flags, **options) as server:
        yield server


def evaluate(server, model, action, **parameters):
    """Have an evaluator (models/evaluator.py) evaluate this Python expression."""
    return server.infer(model, tensor("text_input", "BYTES", [1], [action]), parameters=parameters)


@contextmanager
def within(server, memory_bytes):
    """Require that during the block no process dies or grows by more than `memory_bytes`.

    The server must also stay ready throughout. With `pytest -s` this prints the figures that the
    manual's page on limits gives.
    """
    processes = server.frontends() + server.workers()
    before = {pid: reset_peak(pid) for pid in (server.pid, *(one.pid for one in processes))}
    helpers_before = {}
    for helper in server.helpers():
        with suppress(OSError, TypeError):  # An idle helper may exit at any moment.
            helpers_before[helper.pid] = reset_peak(helper.pid)
    over, waits_s = threading.Event(), [0.0]

    def bystander():
        while not over.wait(0.02):
            started_s = time.monotonic()
            assert server.ready()
            waits_s.append(time.monotonic() - started_s)

    with stopping_callers([in_thread(bystander)], over):
        yield
    growths_bytes = [peak_bytes(pid) - old for pid, old in before.items()]
    for helper in server.helpers():
        with suppress(OSError, TypeError):
            old = helpers_before.get(helper.pid, NEW_HELPER_BYTES)
            growths_bytes.append(peak_bytes(helper.pid) - old)
    growth_bytes = max(growths_bytes)
    print(f" grew by {growth_bytes / MIB:.0f} MiB; others waited up to {max(waits_s):.2f} s")
    assert growth_bytes <= memory_bytes + NOISE_BYTES
    assert "codec helper" not in server.log  # None has died or overrun.
    assert server.infer("gated", tensor("x", "UINT8", [1], [7])).outputs == {"y": [7]}
