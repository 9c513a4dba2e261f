"""Models for tests of gRPC, and ways to build and read raw messages.

`clerk` answers with what it can see of a request. `talker` is decoupled, and streams each word of
its input. Certain words make them fail, or wait to be cancelled.
"""

import queue
from contextlib import contextmanager

import numpy as np
from tritonclient.grpc import service_pb2 as pb

from tests.support.backends import write_model
from tests.support.server import LIMIT_S
from tests.support.servers import frontend_models as shared

_TENSORS = """
backend: "python"
input { name: "action" data_type: TYPE_STRING dims: 1 }
output { name: "word" data_type: TYPE_STRING dims: 1 }
"""
_HEAD = """
import pathlib, threading, time
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def say(word, **more):
    return pb.InferenceResponse([pb.Tensor("word", np.array([word], object))], **more)

def refuse():
    return pb.InferenceResponse([], error=pb.TritonError("kaboom", pb.TritonError.ALREADY_EXISTS))

def note(name, text=""):
    with (pathlib.Path(pb.get_model_dir()).parents[2] / name).open("a") as file:
        file.write(text)

def linger(request, watched):
    note(f"{request.request_id()}.began")
    while not watched.is_cancelled():
        time.sleep(0.005)
    note(f"{request.request_id()}.cancelled")

def action_of(request):
    return request.inputs()[0].as_numpy()[0].decode()
"""
_CLERK = """
def answer(request):
    action = action_of(request)
    if action == "fail":
        return refuse()
    if action == "linger":
        linger(request, request)
    if action == "annotate":
        return say("", parameters={"b": True, "i": -3, "s": "é"})
    return say(f"{request.correlation_id()!r} {request.flags()} {request.parameters()}")

class TritonPythonModel:
    def execute(self, requests):
        return [answer(request) for request in requests]
"""
_TALKER = """
def talk(request, words, sender):
    for word in words:
        if word == "linger":
            linger(request, sender)
        elif word == "flood":
            for index in range(400):
                if not sender.is_cancelled():
                    sender.send(say(f"{index:<262144}"))
                    note("flooded", ".")
        elif word.endswith("."):
            return sender.send(say(word), FINAL)
        else:
            sender.send(refuse() if word == "fail" else say(word))
    sender.send(flags=FINAL)

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            arguments = request, action_of(request).split(), request.get_response_sender()
            threading.Thread(target=talk, args=arguments, daemon=True).start()
"""
_IDENTITY = """backend: "identity" version_policy {{ all {{}} }}
input {{ name: "INPUT0" data_type: TYPE_{0} dims: -1 }}
output {{ name: "OUTPUT0" data_type: TYPE_{0} dims: -1 }}
"""
_COUNTER_TENSORS = """backend: "python"
input { name: "sizes" data_type: TYPE_INT32 dims: -1 }
output { name: "y" data_type: TYPE_INT32 dims: -1 }
"""
_COUNTER = """
def count_to(size):
    return pb.InferenceResponse([pb.Tensor("y", np.arange(size, dtype="i4"))])

class TritonPythonModel:
    def execute(self, requests):
        if not DECOUPLED:
            return [count_to(request.inputs()[0].as_numpy()[0]) for request in requests]
        for request in requests:
            sender = request.get_response_sender()
            for size in request.inputs()[0].as_numpy():
                sender.send(count_to(size))
            sender.send(flags=FINAL)
"""
_OWN = {
    "clerk": (_TENSORS, _HEAD + _CLERK),
    "talker": (_TENSORS + "model_transaction_policy { decoupled: true }", _HEAD + _TALKER),
}


def write_models(folder):
    models = {name: shared.MODELS[name] for name in ("echo", "gated")}
    models = {name: (config, shared._PROGRAM + code) for name, (config, code) in models.items()}
    for name, (config, code) in (models | _OWN).items():
        write_model(folder / name, config, {"1/model.py": code})
    return folder


def write_identity(folder, datatype="UINT8", rest=""):
    """Write versions 1 and 2 of a model `m`, which gives back its input."""
    write_model(folder / "m", _IDENTITY.format(datatype) + rest, {"1/.keep": "", "2/.keep": ""})
    return folder


def write_counter(folder, decoupled=True):
    """Write a model `counter`, which answers each of its `sizes` with the numbers below it."""
    config = _COUNTER_TENSORS + "model_transaction_policy { decoupled: true }" * decoupled
    code = f"DECOUPLED = {decoupled}{_HEAD}{_COUNTER}"
    write_model(folder / "counter", config, {"1/model.py": code})


def parameters(**values):
    """Return Python values as the `parameters` of a gRPC request."""
    fields = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
    return {
        key: value if isinstance(value, dict) else {fields[type(value)]: value}
        for key, value in values.items()
    }


def tensor(datatype, length, **fields):
    """Return an input for the model `echo`."""
    return {"name": datatype, "datatype": datatype, "shape": [length], **fields}


def echo(*inputs, raw=(), **fields):
    fields.setdefault("outputs", [{"name": f"out_{one['name']}"} for one in inputs])
    return pb.ModelInferRequest(model_name="echo", inputs=inputs, raw_input_contents=raw, **fields)


def identity(content, **fields):
    """Return a request with these bytes for the model `m`."""
    given = {"name": "INPUT0", "datatype": "UINT8", "shape": [len(content)]}
    return pb.ModelInferRequest(
        model_name="m", inputs=[given], raw_input_contents=[content], **fields
    )


def action_request(model, text, request_id="", **values):
    """Return a request that gives `text` to `clerk` or `talker`. `values` are its parameters."""
    given = {"name": "action", "datatype": "BYTES", "shape": [1]}
    given["contents"] = {"bytes_contents": [text.encode()]}
    return pb.ModelInferRequest(
        model_name=model, id=request_id, inputs=[given], parameters=parameters(**values)
    )


def gated(request_id, size_bytes=1):
    return pb.ModelInferRequest(
        model_name="gated",
        id=request_id,
        inputs=[{"name": "x", "datatype": "UINT8", "shape": [size_bytes]}],
        raw_input_contents=[np.ones(size_bytes, np.uint8).tobytes()],
    )


def word(response):
    return response.raw_output_contents[0][4:].decode()


def summary(message):
    """Reduce a stream's message to three values.

    They are the request's id; the word, "error" or None; and the final flag or None.
    """
    response = message.infer_response
    said = word(response) if response.outputs and response.outputs[0].name == "word" else None
    flag = response.parameters.get("triton_final_response")
    return response.id, "error" if message.error_message else said, flag and flag.bool_param


@contextmanager
def open_stream(stub, timeout=LIMIT_S, **options):
    """Open `ModelStreamInfer`.

    Yield a function that sends a request, and the call. Sending None ends the requests.
    """
    requests = queue.SimpleQueue()
    call = stub.ModelStreamInfer(iter(requests.get, None), timeout=timeout, **options)
    try:
        yield requests.put, call
    finally:
        call.cancel()
        requests.put(None)
