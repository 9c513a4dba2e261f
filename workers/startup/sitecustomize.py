"""Python imports this as it starts, if this folder is on PYTHONPATH. See `__init__.py`."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`: Python imports only the first on its path."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]  # noqa: PTH120
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if "SHOAL_PRIVATE_PORT" in os.environ:
        import_module("shoal_private_port").install()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        import_module("shoal_own_devices").install()
    _run_hidden_sitecustomize()
