"""Custom metrics through a real server."""

from tests.support.backends import write_model
from tests.support.server import tensor, wait_for
from tests.support.servers.action_models import load_all

CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_STRING dims: [1] }
output { name: "y" data_type: TYPE_FP64 dims: [1] }
instance_group { count: 2 kind: KIND_CPU }
"""
MODEL = """import os, threading, numpy as np, triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.family = pb.MetricFamily("calls_total", "Calls", pb.MetricFamily.COUNTER)
        self.calls = self.family.Metric({"model": args["model_name"]})

    def execute(self, requests):
        (request,) = requests
        action, y = request.inputs()[0].as_numpy()[0], 0.0
        if action == b"crash":
            os._exit(1)
        if action == b"later":
            threading.Timer(0.05, self.calls.increment, [100]).start()
        elif action == b"read":
            y = self.calls.value()
        elif action == b"surrogate":
            self.family.Metric({"model": "\\ud800"})
        else:
            self.calls.increment(1)
        response = pb.InferenceResponse([pb.Tensor("y", np.array([y]))])
        if action != b"send":
            return [response]
        self.sender = request.get_response_sender()
        threading.Timer(0.01, self.send, [response]).start()

    def send(self, response):
        self.calls.increment(1)
        self.sender.send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
SERIES = 'calls_total{model="m"}'


def test_a_counter_is_current_and_shared_and_lasts_until_its_model_is_unloaded(server):
    model = write_model(server.repository.root / "m", CONFIG, {"1/model.py": MODEL})
    load_all(server)

    def do(action):
        return server.infer("m", tensor("x", "BYTES", [1], [action]))

    assert server.metrics()[SERIES] == 0
    for expected in range(1, 5):
        assert do("count").status == 200
        assert server.metrics()[SERIES] == expected
    for expected in (6, 8):
        assert do("send").status == 200
        assert server.metrics()[SERIES] == expected
    do("later")
    wait_for(lambda: server.metrics()[SERIES] == 108)
    assert "the metric cannot be sent" in do("surrogate").error

    assert do("crash").status == 500
    assert do("read").outputs == {"y": [108]}
    (model / "1/model.py").write_text(MODEL.replace("increment(1)", "increment(10)"))
    assert server.post("/v2/repository/models/m/load").status == 200
    do("count")
    assert server.metrics()[SERIES] == 118

    assert server.post("/v2/repository/models/m/unload").status == 200
    wait_for(lambda: SERIES not in server.metrics())
