"""The `onnxruntime` backend."""

from shoal.workers.backends.onnx.backend import OnnxBackend

__all__ = ["OnnxBackend"]
