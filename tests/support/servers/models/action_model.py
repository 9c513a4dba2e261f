"""Performs the action that each request names, and reports which worker answered.

An action is a key of ACTIONS, and optionally one argument after a space. The model records its
calls in a journal, and waits at gates. Both are files in CONTROL_DIR, which is outside the
repository. Tests append code to this file to add actions or to change how it loads.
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

CONTROL_DIR = Path("@CONTROL_DIR@")
REVISION = "first"


def wait_at(gate):
    while not (CONTROL_DIR / gate).exists():
        time.sleep(0.005)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    while True:
        time.sleep(1)


def start_children():
    """Start three children.

    One is in the worker's process group, one in a session of its own, and one is orphaned in such a
    session.
    """
    subprocess.Popen(["sleep", "600"])
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)


def fork(then):
    """Fork a child, which performs the action `then` and leaves `execute` before its parent."""
    if child := os.fork():
        os.waitpid(child, 0)
        return "parent"
    return ACTIONS[then]("child")


def fail(text):
    raise ValueError(text)


ACTIONS = {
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
            "revision": REVISION,
            "pid": os.getpid(),
        }
        self.note("initialize")
        on_initialize()

    def execute(self, requests):
        tensors = [pb_utils.get_input_tensor_by_name(one, "action") for one in requests]
        actions = [tensor.as_numpy().item().decode() for tensor in tensors]
        self.note("execute", actions=actions)
        return [self.perform(*action.split(" ", 1)) for action in actions]

    def finalize(self):
        on_finalize()
        self.note("finalize")

    def perform(self, verb, *arguments):
        result = ACTIONS[verb](*arguments) if verb else None
        report = json.dumps(self.identity | {"result": result})
        return pb_utils.InferenceResponse([pb_utils.Tensor("report", np.array([[report]], object))])

    def note(self, event, **details):
        with (CONTROL_DIR / "journal").open("a") as journal:
            journal.write(json.dumps(self.identity | details | {"event": event}) + "\n")
