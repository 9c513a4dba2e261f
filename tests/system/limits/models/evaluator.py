"""Evaluates each request's text, which calls one of these functions to use up some resource."""

import os
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
Family = pb_utils.MetricFamily

kept = []
senders = []


def beside_repository(name):
    return Path(pb_utils.get_model_dir()).parents[2] / name


def wait_while(name):
    while beside_repository(name).exists():
        time.sleep(0.005)


def text(size_bytes):
    return "a" * size_bytes


def families(count, name_characters, description_bytes):
    for index in range(count):
        name = f"spent_{index}_".ljust(name_characters, "a")
        kept.append(Family(name=name, description=text(description_bytes), kind=Family.GAUGE))


def series(count, labels_bytes, buckets=0):
    kind = Family.HISTOGRAM if buckets else Family.GAUGE
    family = Family(name=f"spent_in_{buckets}", description="", kind=kind)
    more = {"buckets": list(range(buckets))} if buckets else {}
    for index in range(count):
        kept.append(family.Metric(labels={"k": str(index).ljust(labels_bytes - 1, "a")}, **more))


def write(line, count=1):
    for _ in range(count):
        os.write(1, line)


def shout(line, count):
    for _ in range(count):
        print(line)


def response(value, **more):
    tensors = {"text_output": np.array([str(value)], object), **more}
    return pb_utils.InferenceResponse([pb_utils.Tensor(*one) for one in tensors.items()])


def zeros(name, size_bytes):
    return response("", **{name: np.zeros(size_bytes, np.uint8)})


def flood(sender, count, size_bytes):
    """Stream `count` responses. The file `sent` grows by a byte for each one."""
    with beside_repository("sent").open("ab", buffering=0) as file:
        for _ in range(count):
            if sender.is_cancelled():
                break
            sender.send(response(text(size_bytes)))
            file.write(b".")
    sender.send(flags=FINAL)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def hold(sender):
    """Send the number of open streams, and keep this one open until the file `shut` has gone."""

    def end_all():
        wait_while("shut")
        while senders:
            senders.pop().send(flags=FINAL)

    sender.send(response(len(senders) + 1))
    if not beside_repository("shut").exists():
        sender.send(flags=FINAL)
        return
    senders.append(sender)
    if len(senders) == 1:
        in_background(end_all)


def share(sender, count, size_bytes):
    """Wait until there are two streams, and then send to both in turn from one thread."""

    def take_turns(*both):
        for _ in range(count):
            for one in both:
                one.send(response(text(size_bytes)))
        for one in both:
            one.send(flags=FINAL)

    sender.send(response(""))
    senders.append(sender)
    if len(senders) == 2:
        in_background(take_turns, senders.pop(), senders.pop())


def answer(request):
    try:
        result = eval(expression_of(request))
    except pb_utils.TritonModelException as error:
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
    return result if isinstance(result, pb_utils.InferenceResponse) else response(result)


def expression_of(request):
    return pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy().item()


class TritonPythonModel:
    def initialize(self, args):
        self.decoupled = args["model_name"] == "streamer"

    def execute(self, requests):
        if not self.decoupled:
            return [answer(request) for request in requests]
        for request in requests:
            eval(expression_of(request), globals() | {"sender": request.get_response_sender()})
        return None
