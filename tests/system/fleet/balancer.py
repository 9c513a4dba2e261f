"""Two servers behind a real HAProxy, which runs deploy/haproxy.cfg with only its addresses changed.

The backend `general` has the servers `a` and `b`. `large` has only `b`, under both of its names.
"""

import csv
import http.client
import json
import re
import subprocess
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress

from tests.support.backends import write_model
from tests.support.clients.agent import free_ports
from tests.support.paths import ROOT
from tests.support.server import (
    HOST,
    LIMIT_S,
    Server,
    in_thread,
    stopping_callers,
    tensor,
    wait_for,
)

CONFIG = (ROOT / "deploy" / "haproxy.cfg").read_text()
GRPC_CONFIG = (ROOT / "deploy" / "haproxy-grpc.cfg").read_text()
DRAIN = re.search(r"--drain-secs=\d+", CONFIG)[0]
REQUEST = {"inputs": [tensor("x", "INT32", [1, 1], [1])]}

_TENSORS = """backend: "python" max_batch_size: 64
input { name: "x" data_type: TYPE_INT32 dims: -1 }
output { name: "server" data_type: TYPE_STRING dims: 1 }
"""
_MODEL = """
import os, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.name = os.environ["SERVER_NAME"]
        self.delay_s = {"a": 0.02, "b": 0.1}[self.name] if args["model_name"] == "uneven" else 0

    def execute(self, requests):
        time.sleep(self.delay_s)
        name = pb_utils.Tensor("server", np.array([[self.name]], object))
        return [pb_utils.InferenceResponse([name]) for _ in requests]
"""
_WRITER_CONFIG = """backend: "python" model_transaction_policy { decoupled: true }
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: 1 }
"""
_WRITER = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        prompt = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy().item()
        sender = request.get_response_sender()
        text = pb_utils.Tensor("text_output", np.array(["first"], object))
        sender.send(pb_utils.InferenceResponse([text]))
        if prompt.startswith(b"endless"):
            print("began", prompt.decode(), flush=True)
            while not sender.is_cancelled():
                time.sleep(0.01)
            print("cancelled", prompt.decode(), flush=True)
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 60000000 }"


class Fleet:
    """The servers `a` and `b`, and the HAProxy in front of them. `stack` stops them all."""

    def __init__(self, folder, stack, flags=(), defaults="", grpc=False):
        """`flags` are for each server, and `defaults` are lines for that section of the file."""
        self.servers = {}
        self._flags = flags
        self._folder, self._stack = folder, stack
        self.port, self.grpc_port, self._statistics_port, *ports = free_ports(9)
        self._ports = {"a": ports[:2], "b": ports[2:4]}
        self._grpc_ports = {"a": ports[4], "b": ports[5]} if grpc else {}
        for name, own in (("a", {}), ("b", {"llm": ""})):
            for model, config in {"even": "", "uneven": "", "chat": _SEQUENCES, **own}.items():
                write_model(folder / name / model, _TENSORS + config, {"1/model.py": _MODEL})
            if own:
                write_model(folder / name / "diffusion", _WRITER_CONFIG, {"1/model.py": _WRITER})
            self.start(name)
        (folder / "haproxy.cfg").write_text(
            self._config().replace("\nfrontend inference", f"{defaults}\nfrontend inference")
        )
        haproxy = subprocess.Popen(["haproxy", "-db", "-f", folder / "haproxy.cfg"])
        stack.callback(haproxy.wait)
        stack.callback(haproxy.kill)
        self.wait_until_up()

    def _config(self):
        places = iter(self._ports[name] for name in "abbb")
        text, count = re.subn(
            r"192\.0\.2\.\d+:8000 agent-port 8003",
            lambda match: "{}:{} agent-port {}".format(HOST, *next(places)),
            CONFIG,
        )
        text = text.replace("bind :8080", f"bind {HOST}:{self.port}")
        text = text.replace(":8404", f":{self._statistics_port}")
        if self._grpc_ports:
            text += GRPC_CONFIG.replace("bind :8081", f"bind {HOST}:{self.grpc_port}")
            for name, port in self._grpc_ports.items():
                text = re.sub(rf"(server {name}) \S+:8001 ", rf"\1 {HOST}:{port} ", text)
        assert count == 4
        assert set(re.findall(r"(?m)^ +(?:bind|server \w+) ([^:]*):", text)) == {HOST}
        return text

    def start(self, name):
        http_port, agent_port = self._ports[name]
        flags = f"--http-port={http_port}", f"--agent-port={agent_port}", DRAIN, *self._flags
        if self._grpc_ports:
            flags += ("--allow-grpc=true", f"--grpc-port={self._grpc_ports[name]}")
        env = {"SERVER_NAME": name}
        # With other flags, only HAProxy may be able to ask whether it is ready.
        server = Server(self._folder / name, *flags, env=env, ready=not self._flags)
        self.servers[name] = self._stack.enter_context(server)

    def view(self):
        """Return HAProxy's statistics for each server of the backend `general`."""
        with suppress(ConnectionRefusedError), self.connect(self._statistics_port) as connection:
            connection.request("GET", "/;csv")
            rows = csv.DictReader(connection.getresponse().read().decode().splitlines())
            return {row["svname"]: row for row in rows if row["# pxname"] == "general"}
        return {}

    def wait_until(self, name, status):
        wait_for(lambda: self.view().get(name, {}).get("status") == status, f"{name}: {status}")

    def wait_until_up(self):
        for name in self.servers:
            self.wait_until(name, "UP")

    def connect(self, port=None):
        return closing(http.client.HTTPConnection(HOST, port or self.port, timeout=LIMIT_S))

    def infer(self, model, headers=None, **fields):
        with self.connect() as connection:
            return served_by(connection, model, headers, **fields)

    @contextmanager
    def load(self, model, clients):
        """Yield a count of replies by server. No request may fail, and no client retries."""
        counts, over, lock = Counter(), threading.Event(), threading.Lock()

        def call(keeps_alive):
            with self.connect() as connection:
                while not over.wait(0.005):
                    try:
                        name = served_by(connection, model)
                    except (AssertionError, OSError, http.client.HTTPException) as error:
                        name = f"failed: {error!r}"
                        connection.close()
                    with lock:
                        counts[name] += 1
                    if not keeps_alive:
                        connection.close()

        with stopping_callers([in_thread(call, number % 4) for number in range(clients)], over):
            yield counts
        assert counts.keys() <= self.servers.keys(), counts


def served_by(connection, model, headers=None, **fields):
    """Make a request that must succeed, and return the name of the server that answered."""
    body = json.dumps(REQUEST | fields).encode()
    connection.request("POST", f"/v2/models/{model}/infer", body, headers or {})
    response = connection.getresponse()
    reply = response.read()
    assert response.status == 200, reply
    return json.loads(reply)["outputs"][0]["data"][0]
