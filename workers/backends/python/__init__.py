"""The `python` backend, which runs the class `TritonPythonModel` of a `model.py`."""

from shoal.workers.backends.python.backend import PythonBackend

__all__ = ["PythonBackend"]
