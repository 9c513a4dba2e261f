"""Small Python models that take an integer `x` and give `y`, and ways to deploy and call them."""

import json
import textwrap
import threading
from contextlib import contextmanager

import pytest

from tests.support.configs import parameter
from tests.support.model_files.small_models import chain_config
from tests.support.server import Server, in_thread, stopping_callers, tensor, wait_for

CRASH = -99  # This input makes any of these models kill its own worker.
STOP_FIRST = parameter("shoal.reload", "stop_first")
MODES = {
    "none": (),
    "explicit": ("--model-control-mode=explicit", "--load-model=*"),
    "poll": ("--model-control-mode=poll", "--repository-poll-secs=0.1"),
}
every_mode = pytest.mark.parametrize(
    "mode", [pytest.param(name, marks=pytest.mark.slow if name != "none" else ()) for name in MODES]
)

_SOURCE = """import os, time, threading, numpy as np, triton_python_backend_utils as pb
HERE = os.path.dirname(__file__)
def wait_at(gate):
    open(gate + ".reached", "w").close()
    while not os.path.exists(gate): time.sleep(0.01)
{caller}
class TritonPythonModel:
    def initialize(self, args):
{init}
    def execute(self, requests):
        return [self.one(request) for request in requests]
    def one(self, request):
        x = pb.get_input_tensor_by_name(request, "x").as_numpy()
        if x.flat[0] == {crash}: os.kill(os.getpid(), 9)
{body}
        return pb.InferenceResponse([pb.Tensor("y", x)])
"""
_CALLER = """def call(model, x):
    x = pb.Tensor("x", np.int32(x).reshape(-1, 1))
    reply = pb.InferenceRequest(model_name=model, inputs=[x], requested_output_names=["y"]).exec()
    if reply.has_error(): raise pb.TritonModelException(reply.error().message())
    return pb.get_output_tensor_by_name(reply, "y").as_numpy()
"""


def signature(rows=4):
    return f"""max_batch_size: {rows}
input {{ name: "x" data_type: TYPE_INT32 dims: 1 }}
output {{ name: "y" data_type: TYPE_INT32 dims: 1 }}
"""


def model(name, body="pass", init="pass", config="", version=1, rows=4):
    """Return a model's files, by path.

    The code `init` runs in `initialize`. The code `body` runs for each request, and its final `x`
    is output as `y`. Both may use `call` and `wait_at`.
    """
    caller = _CALLER if "call(" in body + init else ""
    init, body = (textwrap.indent(textwrap.dedent(code), " " * 8) for code in (init, body))
    return {
        f"{name}/config.pbtxt": f'backend: "python"\n{signature(rows)}{config}',
        f"{name}/{version}/model.py": _SOURCE.format(
            init=init, body=body, crash=CRASH, caller=caller
        ),
    }


def ensemble(name, *steps, version=-1, config="", rows=4):
    """Return the files of an ensemble that passes `x` through these models in turn."""
    config = chain_config(steps, signature(rows) + config, version)
    return {f"{name}/config.pbtxt": config, f"{name}/1/.keep": ""}


def pair(key, init="pass", config="", version=1):
    """Return the files of two tied models, `encode` and `decode`, and of two models that use them.

    `encode` adds 100 times `key`, and `decode` subtracts it. So the ensemble `chain` and the model
    `caller` give their input back only if both steps come from the same deployment.
    """
    files = model("encode", f"x = x + {key}00", config=config, version=version)
    files |= model("decode", f"x = x - {key}00", init, config, version)
    files |= model("caller", 'x = call("decode", call("encode", x))')
    return files | ensemble("chain", "encode", "decode")


def canary(shares):
    """Return the config.pbtxt text that serves every version, with these shares of the traffic."""
    return "version_policy { all {} }" + parameter("shoal.traffic", shares)


def write(root, files):
    """Write these files, overwriting in place as `cp` does. Return `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def serving(root, mode="none", *flags):
    return Server(root, *MODES[mode], *flags)


def send(server, name, *rows):
    return server.infer(name, tensor("x", "INT32", [len(rows), 1], rows))


def values(server, name, *rows):
    return send(server, name, *rows).outputs["y"]


def command(server, *words, status=0):
    """Run a `shoal` command with `--json`, check its exit status, and return what it printed."""
    result = server.command(*words, "--json")
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def changes(server, *words, status=0):
    """Run a command that reloads models, and return what happened to each one that changed."""
    outcomes = command(server, *words, status=status)["models"]
    return {one["model"]: one["change"] for one in outcomes if one["change"] != "unchanged"}


def versions(server):
    """Return what `shoal status` says of each version, by `NAME/VERSION`."""
    models = command(server, "status", "--interval-secs=0")["models"]
    return {f"{one['name']}/{one['version']}": one for one in models}


@contextmanager
def traffic(server, *names, x=7):
    """Call each model without pause. Yield a growing list of (model, output or error status)."""
    answers, over = [], threading.Event()

    def call(name):
        while not over.is_set():
            reply = send(server, name, x)
            answers.append((name, reply.outputs["y"][0] if reply.status == 200 else reply.status))

    def one_more():
        count = len(answers)
        wait_for(lambda: {name for name, _ in answers[count:]} == set(names), "further answers")

    with stopping_callers([in_thread(call, name) for name in names], over):
        one_more()
        yield answers
        one_more()
