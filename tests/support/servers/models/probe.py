"""Obeys the order in each request, says who answered, and keeps a journal on the desk.

The desk is a folder outside the repository. Tests append to this file to change how it loads.
"""

import ctypes
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

DESK = Path("@DESK@")
EDITION = "first"


def wait_at(gate):
    while not (DESK / gate).exists():
        time.sleep(0.005)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    while True:
        time.sleep(1)


def start_children():
    """One in the worker's group, one in a session of its own, and one that is orphaned there."""
    subprocess.Popen(["sleep", "600"])
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)


def fork(then):
    """The child does what `then` says, and returns from `execute` before its parent."""
    if child := os.fork():
        os.waitpid(child, 0)
        return "parent"
    return ORDERS[then]("child")


def fail(text):
    raise ValueError(text)


ORDERS = {
    "wait": wait_at,
    "segfault": segfault,
    "hang": hang,
    "children": start_children,
    "fork": fork,
    "raise": fail,
    "exit": lambda: os._exit(13),
    "sys.exit": lambda: sys.exit(0),
    "kill": lambda: os.kill(os.getpid(), 9),
    "index": lambda index: [10, 11, 12][int(index)],
    "echo": lambda text: text,
}


def on_initialize():
    pass


def on_finalize():
    pass


class TritonPythonModel:
    def initialize(self, args):
        self.identity = {
            "model": args["model_name"],
            "version": int(args["model_version"]),
            "edition": EDITION,
            "pid": os.getpid(),
        }
        self.note("initialize")
        on_initialize()

    def execute(self, requests):
        tensors = [pb_utils.get_input_tensor_by_name(one, "order") for one in requests]
        orders = [tensor.as_numpy().item().decode() for tensor in tensors]
        self.note("execute", orders=orders)
        return [self.obey(*order.split(" ", 1)) for order in orders]

    def finalize(self):
        on_finalize()
        self.note("finalize")

    def obey(self, verb, *arguments):
        result = ORDERS[verb](*arguments) if verb else None
        report = json.dumps(self.identity | {"result": result})
        return pb_utils.InferenceResponse([pb_utils.Tensor("report", np.array([[report]], object))])

    def note(self, event, **details):
        with (DESK / "journal").open("a") as journal:
            journal.write(json.dumps(self.identity | details | {"event": event}) + "\n")
