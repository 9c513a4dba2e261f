"""Drives a backend as a worker does, but inside the test's own process."""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from shoal.config.model import BrokenModel
from shoal.config.placement.assign import place_without_server
from shoal.config.repository.source import read_source
from shoal.config.sections.spec import build_spec
from shoal.workers.backends import Context, Request, find_backend


def onnx_model(graph):
    """Return an ONNX model made from a graph in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph}')


def write_model(directory, config, files):
    """Write a model's folder. `files` maps paths inside it to text, bytes or ONNX models."""
    for name, content in {"config.pbtxt": config, **files}.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


class Instance:
    """Loads version 1 of the model in `directory`, through the steps that a worker takes."""

    def __init__(self, directory: Path, *, auto_complete=True, settings=None):
        source = read_source(directory.name, directory, shown_as=directory)
        assert not isinstance(source, BrokenModel), source.reason
        if source.backend == "tensorrt":  # A TensorRT instance needs a GPU and its profiles.
            source = place_without_server(source, source.config["default_model_filename"])
        context = Context(source.name, 1, directory, source.instances[0], 1, settings or {})
        self.backend = find_backend(source.backend)(context, source.config)
        config = self.backend.complete(source.config) if auto_complete else source.config
        self.spec = build_spec(config, source.labels)
        self.backend.verify(self.spec)
        self.backend.initialize(self.spec)

    def request(self, inputs, outputs=None, **fields):
        """Make a backend's request from arrays, which it sees as read-only views."""
        views = {name: np.asarray(array).view() for name, array in inputs.items()}
        for view in views.values():
            view.flags.writeable = False
        rows = len(next(iter(views.values()))) if self.spec.max_batch_size else 1
        outputs = outputs or [tensor.name for tensor in self.spec.outputs]
        return Request(views, outputs, rows, **fields)

    def execute(self, *batch):
        """Run one batch. Each request may be given as just its inputs."""
        requests = [each if isinstance(each, Request) else self.request(each) for each in batch]
        try:
            return self.backend.execute(requests)
        finally:
            self.backend.release_inputs()

    def infer(self, **inputs):
        """Run one request. Return its outputs, or raise its error."""
        (response,) = self.execute(inputs)
        if isinstance(response, Exception):
            raise response
        return response.outputs


@contextmanager
def isolated_imports():
    """On exit, undo what loading a Python model did to `sys.path` and `sys.modules`."""
    path, dont_write_bytecode = sys.path.copy(), sys.dont_write_bytecode
    try:
        yield
    finally:
        added = tuple(sys.path[len(path) :])
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            if name == "1" or file.startswith(added):
                del sys.modules[name]
        sys.path[:], sys.dont_write_bytecode = path, dont_write_bytecode
