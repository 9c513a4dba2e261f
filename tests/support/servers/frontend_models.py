"""Small Python models for tests of the frontend, and servers for them."""

from contextlib import contextmanager

import pytest

from shoal.config.datatypes import DATATYPES
from tests.support.backends import write_model
from tests.support.server import Server, wait_for

_PROGRAM = """
import pathlib, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse(answer(request, len(requests))) for request in requests]
"""
_ECHO = """
def answer(request, batch):
    return [pb.Tensor("out_" + one.name(), one.as_numpy()) for one in request.inputs()]
"""
_TELL_PARAMETERS = """
def answer(request, batch):
    return [pb.Tensor("y", np.array([request.parameters()], object))]
"""
_NEGATE = """
def answer(request, batch):
    x = request.inputs()[0].as_numpy()
    return [pb.Tensor("y", -x), pb.Tensor("batch", np.array([[batch]], np.int32))]
"""
_GATE = """
def answer(request, batch):
    folder = pathlib.Path(pb.get_model_dir()).parents[2]
    with (folder / "calls").open("a") as calls:
        print(request.request_id(), file=calls)
    while (folder / "shut").exists():
        time.sleep(0.005)
    return [pb.Tensor("y", np.array([request.inputs()[0].as_numpy().sum()], np.int64))]
"""


def _config(inputs, outputs, dims="[-1]", rest=""):
    lines = ['backend: "python"', rest]
    for kind, tensors, extra in (("input", inputs, "optional: true"), ("output", outputs, "")):
        for name, datatype in tensors.items():
            data_type = DATATYPES[datatype].config_name
            lines += [f'{kind} {{ name: "{name}" data_type: {data_type} dims: {dims} {extra} }}']
    return "\n".join(lines)


_PAIRS = """max_batch_size: 4
dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 60000000 }"""
_PARAMETERS = (_config({"x": "INT32"}, {"y": "BYTES"}), _TELL_PARAMETERS)
MODELS = {
    # An optional input for each datatype, named after it.
    "echo": (_config({d: d for d in DATATYPES}, {f"out_{d}": d for d in DATATYPES}), _ECHO),
    "pairs": (_config({"x": "FP32"}, {"y": "FP32", "batch": "INT32"}, rest=_PAIRS), _NEGATE),
    "grid": (_config({"x": "FP32"}, {"out_x": "FP32"}, "[-1, -1]"), _ECHO),
    "gated": (_config({"x": "UINT8"}, {"y": "INT64"}), _GATE),
    "stats": _PARAMETERS,  # This name is also part of a route.
    "modèle +1%": _PARAMETERS,
}


@contextmanager
def serving(folder, models, *flags, **options):
    """Serve these `MODELS` from `folder`.

    On exit, require that no frontend has died and that the log has no traceback.
    """
    for name in models:
        config, answer = MODELS[name]
        write_model(folder / "models" / name, config, {"1/model.py": _PROGRAM + answer})
    with Server(folder / "models", *flags, **options) as server:
        server.folder = folder
        frontends = set(server.frontends())
        yield server
        assert frontends <= set(server.frontends())
        assert "Traceback" not in server.log


def server_fixture(models, *flags):
    """Return a fixture that serves these `MODELS` to a whole module."""

    @pytest.fixture(scope="module")
    def server(tmp_path_factory):
        with serving(tmp_path_factory.mktemp("server"), models, *flags) as server:
            yield server

    return server


def connections(server):
    """Return the open connections of a server that has one frontend."""
    (frontend,) = server.frontends()
    return [one for one in frontend.net_connections() if one.raddr]


class Gate:
    """Inside the `with` block, the model `gated` holds each request until `open` is called."""

    def __init__(self, server):
        self._server = server
        self._shut, self._calls = server.folder / "shut", server.folder / "calls"

    def __enter__(self):
        self._calls.write_text("")
        self._shut.touch()
        return self

    def __exit__(self, *exception):
        self.open()

    def open(self):
        self._shut.unlink(missing_ok=True)

    @property
    def calls(self):
        """The ids of the requests that have reached the model."""
        return self._calls.read_text().split()

    def wait_for_queue(self, count):
        series = 'nv_inference_pending_request_count{model="gated",version="1"}'
        wait_for(lambda: self._server.metrics()[series] == count, f"a queue of {count}")
