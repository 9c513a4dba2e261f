"""The server that the suite runs against: Shoal, or the Triton that `TRITON_COMMAND` starts."""

import os
import shlex
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from urllib.request import urlopen

from tests.support.paths import ROOT
from tests.support.server import HOST, LIMIT_S, Server, wait_for

TRITON_COMMAND = os.environ.get("TRITON_COMMAND", "")
REPOSITORY = ROOT / "tests/conformance/models"
MODELS = ["add_sub", "chain", "classifier", "faulty", "identity", "keyed_sum", "request_info"]
MODELS += ["streamer", "versioned"]
FLAGS = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in MODELS)]
FLAGS += [f"--{protocol}-header-forward-pattern=^x-forward-.*" for protocol in ("http", "grpc")]


def differs(*, shoal, triton):
    """Return the value to expect from the server under test, where the two differ on purpose.

    Each such difference is listed in the manual.
    """
    return triton if TRITON_COMMAND else shoal


def serve():
    if TRITON_COMMAND:
        return _triton()
    allowed = ["--allow-client-shm=true", "--allow-model-upload=true"]
    return Server(REPOSITORY, *FLAGS, *allowed, grpc=True)


@contextmanager
def _triton():
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(2)]
        http_port, grpc_port = (one.getsockname()[1] for one in sockets)
    argv = [*shlex.split(TRITON_COMMAND), f"--model-repository={REPOSITORY}", *FLAGS]
    argv += [f"--http-address={HOST}", f"--http-port={http_port}", "--allow-metrics=false"]
    argv += [f"--grpc-address={HOST}", f"--grpc-port={grpc_port}", "--exit-timeout-secs=5"]
    server = SimpleNamespace(url=f"{HOST}:{http_port}", grpc_url=f"{HOST}:{grpc_port}")

    def ready():
        assert process.poll() is None, "Triton exited"
        with suppress(OSError), urlopen(f"http://{server.url}/v2/health/ready", timeout=LIMIT_S):
            return True

    with subprocess.Popen(argv, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}) as process:
        try:
            wait_for(ready, "Triton's readiness")
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
