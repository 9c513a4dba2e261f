"""Python models with one INT32 input `x` and one INT32 output `y`, and chains of them."""

import textwrap

from tests.support.backends import write_model
from tests.support.server import tensor

CRASH = -99  # This input makes any of these models kill its own worker.
_SOURCE = """\
import os, time, numpy as np, triton_python_backend_utils as pb

class TritonPythonModel:
    total = 0

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = pb.get_input_tensor_by_name(request, "x").as_numpy()
        if x.flat[0] == {crash}:
            os.kill(os.getpid(), 9)
{body}
        return pb.InferenceResponse([pb.Tensor("y", x)])
"""


def signature(max_batch_size=1, x="1", y="1", y_fields=""):
    return (
        f"max_batch_size: {max_batch_size}\n"
        f'input {{ name: "x" data_type: TYPE_INT32 dims: [{x}] }}\n'
        f'output {{ name: "y" data_type: TYPE_INT32 dims: [{y}] {y_fields} }}\n'
    )


def add_model(root, name, body="pass", config=None, files=None):
    """Write a model. The code `body` runs for each request, and its final `x` is output as `y`."""
    source = _SOURCE.format(crash=CRASH, body=textwrap.indent(textwrap.dedent(body), " " * 8))
    config = f'backend: "python"\n{config or signature()}'
    write_model(root / name, config, {"1/model.py": source, **(files or {})})


def chain_config(models, fields, version=-1):
    """Return the configuration of an ensemble that passes `x` through these models in turn.

    `fields` is the text that declares the ensemble's tensors.
    """
    links = ["x", *(f"t{index}" for index in range(1, len(models))), "y"]
    steps = "".join(
        f'step {{ model_name: "{model}" model_version: {version} '
        f'input_map {{ key: "x" value: "{x}" }} output_map {{ key: "y" value: "{y}" }} }}'
        for model, x, y in zip(models, links, links[1:], strict=False)
    )
    return f'platform: "ensemble"\n{fields} ensemble_scheduling {{ {steps} }}'


def add_chain(root, name, *models, config=None):
    write_model(root / name, chain_config(models, config or signature()), {})


def send(server, model, value, **fields):
    return server.infer(model, tensor("x", "INT32", [1, 1], [value]), **fields)
