"""Runs the script that a request's parameters hold under the model's own name.

A script is a function of the request, written in a test and sent as source, so it can use only
this module's names. Parameters reach every step of an ensemble and `call` passes them on, so one
request can control a whole pipeline. Without a script, y = x + z + the model's version.

Scripts and tests signal to each other with notes, which are files in the folder NOTES_DIR. A gate
is a note that a script waits for.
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
LATER = object()  # A script returns this if it will answer through the response sender.

this_model = SimpleNamespace(name="", version=0, decoupled=False, batch_size=0)


def notes_dir():
    return Path(os.environ["NOTES_DIR"])


def note(name, value=True):
    """Write a note, which the test or another script can wait for."""
    staged = notes_dir() / f".{threading.get_native_id()}"
    staged.write_text(json.dumps(value))
    staged.replace(notes_dir() / name)


def noted(name):
    return (notes_dir() / name).exists()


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


def send_y(request, y, flags=0):
    """Send one response through the request's response sender."""
    request.get_response_sender().send(response(y), flags)


def end_stream(request):
    """End the request's stream of responses."""
    request.get_response_sender().send(flags=FINAL)


def call(request, model, x=None, **fields):
    """Return a request to another model, with the same scripts, and by default the same `x`."""
    x = x_of(request) if x is None else np.array(x, np.int32, ndmin=2)
    return pb_utils.InferenceRequest(
        inputs=[pb_utils.Tensor("x", x)],
        requested_output_names=["y"],
        model_name=model,
        parameters=json.loads(request.parameters()),
        **fields,
    )


def y_of(answer):
    """Return the answer's `y`, or None if the answer only ends a stream.

    Raise its error, if any.
    """
    if answer.has_error():
        raise pb_utils.TritonModelException(answer.error().message())
    y = pb_utils.get_output_tensor_by_name(answer, "y")
    return None if y is None else y.as_numpy()


def add(request):
    """The default script of a model that is not decoupled."""
    z = pb_utils.get_input_tensor_by_name(request, "z")
    return x_of(request) + (0 if z is None else z.as_numpy()) + this_model.version


def count(request):
    """The default script of a decoupled model, which streams the numbers from 0 to x - 1."""
    for index in range(x_of(request).item()):
        send_y(request, index)
    end_stream(request)


def script_for(request):
    source = json.loads(request.parameters()).get(this_model.name)
    if source is None:
        return count if this_model.decoupled else add
    defined = {}
    exec(source, globals(), defined)
    return defined.popitem()[1]


def as_response(result):
    if this_model.decoupled or result is LATER:
        return None
    if isinstance(result, pb_utils.InferenceResponse):
        return result
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.asarray(result, np.int32))])


class TritonPythonModel:
    def initialize(self, args):
        this_model.name, this_model.version = args["model_name"], int(args["model_version"])
        config = json.loads(args["model_config"])
        this_model.decoupled = pb_utils.using_decoupled_model_transaction_policy(config)

    def execute(self, requests):
        this_model.batch_size = len(requests)
        return [as_response(script_for(request)(request)) for request in requests]


class AsyncModel(TritonPythonModel):
    async def execute(self, requests):
        return [as_response(await script_for(request)(request)) for request in requests]
