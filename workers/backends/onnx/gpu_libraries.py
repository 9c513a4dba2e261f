"""Loads the libraries that ONNX Runtime's GPU providers need, and says which are missing."""

import ctypes
import importlib
import io
import logging
from contextlib import redirect_stdout, suppress
from importlib import metadata
from typing import Any, Final

from shoal.errors import Code, ConfigError, ShoalError
from shoal.workers.backends.onnx.session import CUDA_PROVIDER

_log: Final = logging.getLogger(__name__)

_INSTALL_CUDA: Final = "pip install '/path/to/shoal[gpu,cuda]' brings CUDA and cuDNN"
_BOTH_WHEELS: Final = (
    "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files; "
    "run pip uninstall onnxruntime onnxruntime-gpu, and then pip install '/path/to/shoal[gpu]'"
)
_TENSORRT_LIBRARIES: Final = ("libnvinfer.so.10", "libnvonnxparser.so.10")


class NoGpuError(ShoalError):
    """This installation cannot run ONNX models on the GPU, whatever the model."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"ONNX Runtime cannot use the GPU: {cause}", Code.UNAVAILABLE)


def check_wheel(ort: Any) -> None:
    """Raise `NoGpuError` unless the installed ONNX Runtime is the build for GPUs."""
    has_both = _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu")
    if CUDA_PROVIDER not in ort.get_available_providers():
        hint = "run pip uninstall onnxruntime, and then pip install '/path/to/shoal[gpu]'"
        raise NoGpuError(_BOTH_WHEELS if has_both else f"it is built for the CPU only; {hint}")
    if has_both:
        _log.warning(_BOTH_WHEELS)


def load_cuda(ort: Any) -> str | None:
    """Load CUDA's libraries, preferring those from pip. If any is missing, return a message."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    lines = printed.getvalue().splitlines()
    missing = [line.split()[3].rstrip(":") for line in lines if line.startswith("Failed to load ")]
    if missing:
        return f"{', '.join(missing)} cannot be loaded ({_INSTALL_CUDA})"
    try:
        ctypes.CDLL("libcudnn.so.9")
    except OSError:
        # Recent versions of ONNX Runtime start without cuDNN, and fail at the first convolution.
        _log.warning("cuDNN 9, which many operators need, cannot be loaded: %s", _INSTALL_CUDA)
    return None


def load_tensorrt() -> int:
    """Load TensorRT's libraries, and return their version."""
    with suppress(ImportError):
        importlib.import_module("tensorrt_libs")  # Importing this loads pip's libraries.
    try:
        core, _ = map(ctypes.CDLL, _TENSORRT_LIBRARIES)
    except OSError as error:
        raise ConfigError(
            f"the accelerator 'tensorrt' needs the whole of TensorRT 10: {error}",
            ("optimization", "execution_accelerators", "gpu_execution_accelerator"),
            "pip install 'tensorrt>=10,<11', or remove the accelerator to run on CUDA alone",
        ) from None
    return int(core.getInferLibVersion())


def _is_installed(package: str) -> bool:
    try:
        metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return False
    return True
