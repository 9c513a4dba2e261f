"""A server under a cap on memory, and a watch on what one input costs it."""

import os
import re
import resource
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.backends import write_model
from tests.support.server import ending, tensor
from tests.support.servers.frontend_models import serving
from tests.support.servers.openai_models import populate
from tests.support.servers.probes import later

MIB = 1 << 20
# In full, bodies are as large as the server's default allows, and the tests take minutes.
FULL_SIZE = bool(os.environ.get("SHOAL_FULL_SIZE"))
BODY_BYTES = (64 if FULL_SIZE else 17) * MIB  # The server's limit.
FILL_BYTES = BODY_BYTES - 1000 if FULL_SIZE else 2 * MIB  # Of what is slow to decode.
PROCESS_CAP_BYTES = 4 << 30  # The kernel's, so that a test that fails spares the machine.
CAPPED = ["prlimit", f"--data={PROCESS_CAP_BYTES}"]
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # Or the cap would count its buffers for each core.
NOISE_BYTES = 16 * MIB

_IDENTITY = """backend: "identity"
input {{ name: "INPUT0" data_type: TYPE_{0} dims: -1 }}
output {{ name: "OUTPUT0" data_type: TYPE_{0} dims: -1 }}
"""
_IDENTITIES = {"UINT8": "UINT8", "INT64": "INT64", "FP16": "FP16", "BYTES": "STRING"}
_SPENDER = """backend: "python"
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: 1 }
output { name: "zeros" data_type: TYPE_UINT8 dims: -1 }
"""
SPENDERS = {
    "spender": "",
    "streamer": "model_transaction_policy { decoupled: true }",
    "cached": "response_cache { enable: true }",
    "stateful": """sequence_batching {
        max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 100 }
        state { input_name: "old" output_name: "new" data_type: TYPE_UINT8 dims: -1 } }""",
}


@contextmanager
def capped_server(folder, *flags, datatypes=(), text_models=False, spenders=()):
    """It has `gated`, `spenders`, and a model that echoes each of `datatypes`, by that name."""
    models = folder / "models"
    for name in datatypes:
        write_model(models / name, _IDENTITY.format(_IDENTITIES[name]), {"1/.keep": ""})
    for name in spenders:
        source = (Path(__file__).parent / "models/spender.py").read_text()
        write_model(models / name, _SPENDER + SPENDERS[name], {"1/model.py": source})
    names = ["gated", *datatypes, *spenders]
    if text_models:
        populate(models)
        names += ["measurer", "writer"]
    flags += ("--model-control-mode=explicit", *(f"--load-model={name}" for name in names))
    flags += (f"--http-max-input-size={BODY_BYTES}",)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # For crowds of connections.
    options = {"launcher": CAPPED, "env": ONE_THREAD, "grpc": True}
    with serving(folder, "shoal", ["gated"], *flags, **options) as server:
        yield server


def spend(server, model, order, **parameters):
    """See models/spender.py."""
    return server.infer(model, tensor("text_input", "BYTES", [1], [order]), parameters=parameters)


@contextmanager
def within(server, memory_bytes):
    """No process may grow by more at any moment, or die. Other clients must still be served.

    With `pytest -s` it prints the figures of docs/limits.md.
    """
    pids = [server.pid, *(one.pid for one in server.frontends() + server.workers())]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before = [_peak_bytes(pid) for pid in pids]
    over, waits_s = threading.Event(), [0.0]

    def bystander():
        while not over.wait(0.02):
            started_s = time.monotonic()
            assert server.ready()
            waits_s.append(time.monotonic() - started_s)

    with ending([later(bystander)], over):
        yield
    growth_bytes = max(_peak_bytes(pid) - old for pid, old in zip(pids, before, strict=True))
    print(f" grew by {growth_bytes / MIB:.0f} MiB; others waited up to {max(waits_s):.1f} s")
    assert growth_bytes <= memory_bytes + NOISE_BYTES
    assert server.infer("gated", tensor("x", "UINT8", [1], [7])).outputs == {"y": [7]}


def _peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
