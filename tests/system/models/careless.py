"""Handles its input `x` as the request's parameter `behaviour` says, often carelessly.

A forked child writes its report to a file in CONTROL_DIR, once the test has opened its gate there.
"""

import ctypes
import json
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

CONTROL_DIR = Path("@CONTROL_DIR@")
BUFFERS = {}
KEPT = []


def x_of(request):
    return pb.get_input_tensor_by_name(request, "x")


def answer(**arrays):
    return pb.InferenceResponse([pb.Tensor(*pair) for pair in arrays.items()])


def call(model, *inputs, outputs=("y",)):
    return pb.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=outputs)


def in_buffer(request):
    x = x_of(request).as_numpy()
    buffer = BUFFERS.setdefault(x.shape, np.empty_like(x))
    buffer[:] = x
    return buffer


def leave_report(name, make):
    try:
        while not (CONTROL_DIR / f"{name.partition('-')[0]}.gate").exists():
            time.sleep(0.01)
        (CONTROL_DIR / f"{name}.part").write_text(json.dumps(make()))
        (CONTROL_DIR / f"{name}.part").rename(CONTROL_DIR / name)
    finally:
        os._exit(0)


def shared_memory():
    """Count this process's shared mappings of Shoal's segments, and its descriptors for them."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    mapped = [line for line in maps if "/dev/shm/shoal" in line and line.split()[1][3] == "s"]
    return {"mappings": len(mapped), "descriptors": sum("/dev/shm/shoal" in one for one in links)}


def by_fork(fork):
    def start(child):
        if not fork():
            child()

    return start


def on_a_thread(child):
    thread = threading.Thread(target=by_fork(os.fork), args=(child,))
    thread.start()
    thread.join()


STARTERS = {
    "os": by_fork(os.fork),
    "native": by_fork(ctypes.PyDLL(None).fork),
    "thread": on_a_thread,
    "multiprocessing": lambda run: multiprocessing.get_context("fork").Process(target=run).start(),
}


def fork(request, how, read_first):
    early = x_of(request).as_numpy() if read_first else None
    response = answer(y=np.full(x_of(request).shape(), 7, np.int32))

    def look():
        x = x_of(request).as_numpy() if early is None else early
        y = response.output_tensors()[0].as_numpy()
        return {"x": np.unique(x).tolist(), "y": np.unique(y).tolist()} | shared_memory()

    STARTERS[how](lambda: leave_report(request.request_id(), look))
    return response


def fork_and_impersonate(request, how):
    """Fork a child, which tries to use the worker's connection and then returns from `execute`."""
    if child := {"os": os.fork, "native": ctypes.PyDLL(None).fork}[how]():
        return answer(y=np.int32([[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]]))
    refusals = 0
    for attempt in (request.get_response_sender, call("m", x_of(request)).exec):
        try:
            attempt()
        except pb.TritonModelException as error:
            refusals += "forked" in str(error)
    large = answer(y=np.ones((1, 1 << 17), np.int32))  # It must stay out of the worker's arena.
    assert large.output_tensors()[0].as_numpy().all()
    if x_of(request).as_numpy().item():
        sys.exit(40 + refusals)
    return answer(y=np.int32([[-1]]))


def reuse(request, through):
    make = {"numpy": pb.Tensor, "dlpack": pb.Tensor.from_dlpack}[through]
    buffer = in_buffer(request)
    response = pb.InferenceResponse([pb.Tensor("z", buffer[:, :1]), make("y", buffer)])
    buffer[:] = -1
    return response


def reuse_for_calls(request):
    calls, buffer = [], in_buffer(request)
    for _ in range(2):
        calls.append(call("echo", pb.Tensor("x", buffer)))
        buffer += 100
    return answer(y=sum(one.exec().output_tensors()[0].as_numpy() for one in calls))


def repeat_first(request):
    if not KEPT:
        KEPT.append(answer(y=x_of(request).as_numpy()))
    return KEPT[0]


BEHAVIOURS = {
    "echo": lambda request: answer(y=x_of(request).as_numpy()),
    "fork": fork,
    "impersonate": fork_and_impersonate,
    "reuse": reuse,
    "calls": reuse_for_calls,
    "repeat": repeat_first,
}


class TritonPythonModel:
    def execute(self, requests):
        behaviours = [json.loads(one.parameters()).get("behaviour", '["echo"]') for one in requests]
        behaviours = [json.loads(behaviour) for behaviour in behaviours]
        return [
            BEHAVIOURS[name](one, *more)
            for one, (name, *more) in zip(requests, behaviours, strict=True)
        ]
