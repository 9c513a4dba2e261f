"""The `openvino` backend. Importing it does not import OpenVINO: loading a model does."""

from shoal.workers.backends.openvino.backend import OpenVinoBackend

__all__ = ["OpenVinoBackend"]
