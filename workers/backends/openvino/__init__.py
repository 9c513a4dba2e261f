"""The `openvino` backend. OpenVINO is imported, by `library`, only when a model is loaded.

At load, `options` reads the parameters, and `graph` reshapes the model to match its configuration.
`backend` then compiles it, and runs each batch as one inference request. OpenVINO computes wide
types in narrower ones without saying so. `wide_types` therefore refuses some models at load, and
checks the integer results of every run.
"""

from shoal.workers.backends.openvino.backend import OpenVinoBackend

__all__ = ["OpenVinoBackend"]
