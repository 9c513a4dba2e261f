"""Runs the script that a request's parameters hold under the model's own name.

A script is a function of the request, written in a test and sent as source, so it can use only
this module's names. Parameters reach every step of an ensemble and `call` passes them on, so one
request can direct a whole pipeline. Without a script, y = x + z + the model's version.
"""

import asyncio
import json
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from shoal.workers.backends.python import pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
RESCHEDULE = pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE
LATER = object()  # What a script returns if it leaves its request to a sender.

me = SimpleNamespace(name="", version=0, decoupled=False, batch_size=0)


def desk():
    return Path(os.environ["DESK"])


def note(name, value=True):
    """Leave a value for the test, or open a gate."""
    staged = desk() / f".{threading.get_native_id()}"
    staged.write_text(json.dumps(value))
    staged.replace(desk() / name)


def noted(name):
    return (desk() / name).exists()


def until(condition):
    while not condition():
        time.sleep(0.002)


def wait_at(gate):
    until(lambda: noted(gate))


async def await_gate(gate):
    while not noted(gate):
        await asyncio.sleep(0.002)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def crash(request):
    os._exit(13)


def x_of(request):
    return pb_utils.get_input_tensor_by_name(request, "x").as_numpy()


def response(y):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array(y, np.int32, ndmin=2))])


def say(request, y, flags=0):
    request.get_response_sender().send(response(y), flags)


def end(request):
    request.get_response_sender().send(flags=FINAL)


def call(request, model, x=None, **fields):
    x = x_of(request) if x is None else np.array(x, np.int32, ndmin=2)
    return pb_utils.InferenceRequest(
        inputs=[pb_utils.Tensor("x", x)],
        requested_output_names=["y"],
        model_name=model,
        parameters=json.loads(request.parameters()),
        **fields,
    )


def y_of(answer):
    """Raises the answer's error. None for an answer that only ends a stream."""
    if answer.has_error():
        raise pb_utils.TritonModelException(answer.error().message())
    y = pb_utils.get_output_tensor_by_name(answer, "y")
    return None if y is None else y.as_numpy()


def add(request):
    z = pb_utils.get_input_tensor_by_name(request, "z")
    return x_of(request) + (0 if z is None else z.as_numpy()) + me.version


def count(request):
    """What a decoupled model does without a script."""
    for index in range(x_of(request).item()):
        say(request, index)
    end(request)


def script_for(request):
    source = json.loads(request.parameters()).get(me.name)
    if source is None:
        return count if me.decoupled else add
    defined = {}
    exec(source, globals(), defined)
    return defined.popitem()[1]


def as_response(result):
    if me.decoupled or result is LATER:
        return None
    if isinstance(result, pb_utils.InferenceResponse):
        return result
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.asarray(result, np.int32))])


class TritonPythonModel:
    def initialize(self, args):
        me.name, me.version = args["model_name"], int(args["model_version"])
        config = json.loads(args["model_config"])
        me.decoupled = pb_utils.using_decoupled_model_transaction_policy(config)

    def execute(self, requests):
        me.batch_size = len(requests)
        return [as_response(script_for(request)(request)) for request in requests]


class AsyncModel(TritonPythonModel):
    async def execute(self, requests):
        return [as_response(await script_for(request)(request)) for request in requests]
