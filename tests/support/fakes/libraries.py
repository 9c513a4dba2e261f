"""Puts the stand-ins for cuda-bindings and TensorRT in place of the real ones.

In a test's own process, use `fake_libraries`. For a server, put `SITE` on its PYTHONPATH.
"""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path

SITE = Path(__file__).parent / "site"


@contextmanager
def fake_libraries():
    """Yield a fresh fake GPU (see `_Gpu` in its module), and fail if it was misused."""
    real = _take_modules()
    sys.path.insert(0, str(SITE))
    try:
        gpu = importlib.import_module("cuda.bindings.runtime")._gpu
        yield gpu
        assert gpu.misuses == []
    finally:
        sys.path.remove(str(SITE))
        _take_modules()
        sys.modules.update(real)


def _take_modules():
    names = [name for name in sys.modules if name.split(".")[0] in ("cuda", "tensorrt")]
    return {name: sys.modules.pop(name) for name in names}
