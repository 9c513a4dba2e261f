"""Models that answer with as many bytes as they are asked for, for tests of slow clients."""

import json

from tritonclient.grpc import service_pb2 as pb

from tests.support.backends import write_model
from tests.support.clients.raw_http import post
from tests.support.server import tensor

_CONFIG = """backend: "python"
input { name: "size" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_STRING dims: 1 }
"""
_PROGRAM = """
import threading, time
import numpy as np
import triton_python_backend_utils as pb

def response(size):
    return pb.InferenceResponse([pb.Tensor("y", np.array([b"a" * size], object))])

class TritonPythonModel:
    def initialize(self, args):
        self.decoupled = args["model_name"] == "stream"

    def execute(self, requests):
        (request,) = requests
        size = request.inputs()[0].as_numpy().item()
        if self.decoupled:
            arguments = request.get_response_sender(), size
            return threading.Thread(target=self.stream, args=arguments, daemon=True).start()
        if size < 0:
            return [pb.InferenceResponse([], error=pb.TritonError(request.parameters()))]
        time.sleep(0.1 * (size == 0))
        return [response(size)]

    def stream(self, sender, size):
        if size < 0:
            sender.send(pb.InferenceResponse([], error=pb.TritonError("the first is bad")))
        for _ in range(3):
            sender.send(response(abs(size)))
            time.sleep(0.1 * (size == 0))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def write_sized_models(folder):
    """`whole` answers once, and `stream` three times. Size 0 is slow, and below 0 is an error."""
    write_model(folder / "whole", _CONFIG, {"1/model.py": _PROGRAM})
    decoupled = _CONFIG + "model_transaction_policy { decoupled: true }"
    write_model(folder / "stream", decoupled, {"1/model.py": _PROGRAM})
    return folder


def infer_request(size, *fields):
    inputs = [tensor("size", "INT32", [1], [size])]
    body = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return post("/v2/models/whole/infer", body.encode(), *fields)


def generate_request(size, route="whole/generate"):
    return post(f"/v2/models/{route}", b'{"size":%d}' % size)


def grpc_request(size, model="whole"):
    request = pb.ModelInferRequest(model_name=model)
    request.inputs.add(name="size", datatype="INT32", shape=[1]).contents.int_contents.append(size)
    return request.SerializeToString()
