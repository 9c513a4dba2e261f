"""Finds TensorRT, listens to its logger, and loads a plan."""

import ctypes
import importlib
import logging
from collections import deque
from pathlib import Path
from typing import Any, Final

from shoal.errors import Code, ShoalError
from shoal.workers.backends.tensorrt.options import TensorRtOptions

_log: Final = logging.getLogger(__name__)

# These are tried in order: the full runtime, the lean one, and the lean one's bindings alone.
_MODULES: Final = ("tensorrt", "tensorrt_lean", "tensorrt_lean_bindings")
_MAJOR_VERSIONS: Final = ("10", "11")
_MAX_ERRORS: Final = 8
_INSTALL: Final = "install the version that built the plan: pip install '/path/to/shoal[tensorrt]'"


class TensorRtLibrary:
    """The `tensorrt` module, as `trt`, with a logger that records the causes of its failures."""

    def __init__(self) -> None:
        self.trt = trt = _import_tensorrt()
        self._errors: deque[str] = deque(maxlen=_MAX_ERRORS)
        errors, severities = self._errors, trt.ILogger.Severity

        class ErrorRecorder(trt.ILogger):  # type: ignore[misc, name-defined]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, msg: str) -> None:
                if severity in (severities.INTERNAL_ERROR, severities.ERROR):
                    errors.append(" ".join(msg.split()))  # `error` quotes these.
                level = logging.WARNING if severity == severities.WARNING else logging.DEBUG
                _log.log(level, "TensorRT: %s", msg)

        self._logger = ErrorRecorder()

    def forget_errors(self) -> None:
        self._errors.clear()

    def error(self, problem: str, code: Code = Code.INTERNAL) -> ShoalError:
        """Return an error for a call that has failed, with what TensorRT logged about it.

        TensorRT's calls only return False or None, and give the cause to the logger.
        """
        logged = "; ".join(self._errors)
        self._errors.clear()
        return ShoalError(f"{problem}. TensorRT said: {logged}" if logged else problem, code)

    def load(self, directory: Path, file: Path, options: TensorRtOptions) -> Any:
        """Deserialise the plan. Open CUDA first, because TensorRT crashes if there is no driver."""
        trt = self.trt
        try:
            plan = (directory / file).read_bytes()
        except OSError as error:
            raise ShoalError(f"cannot read {file}: {error.strerror}", Code.INTERNAL) from None
        self._plugins = [_open_plugin(path) for path in options.plugins]
        if hasattr(trt, "init_libnvinfer_plugins"):  # The lean runtime has no plugins of its own.
            trt.init_libnvinfer_plugins(self._logger, "")
        self.forget_errors()
        try:
            self._runtime = trt.Runtime(self._logger)
        except TypeError:  # This is how TensorRT's binding reports a null pointer.
            raise self.error("TensorRT cannot start on this GPU", Code.UNAVAILABLE) from None
        self._runtime.engine_host_code_allowed = options.version_compatible
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise self.error(f"{file} {self._diagnosis(plan)}")
        return engine

    def _diagnosis(self, plan: bytes) -> str:
        """Say why the plan did not load and what to do, judging by TensorRT's log."""
        logged, ours = " ".join(self._errors).lower(), f"TensorRT {self.trt.__version__}"
        # TensorRT's message for a file that is no plan also mentions versions, so that case comes
        # first.
        if plan[1:4] != b"trt":
            return "is not a TensorRT plan; build one with trtexec --onnx=... --saveEngine=..."
        if "host code" in logged or "hostcode" in logged:
            return (
                "holds code of its own; if you trust it, "
                "give --backend-config=tensorrt,version-compatible=true"
            )
        if "plugin" in logged:
            return "needs a plugin; name its library in --backend-config=tensorrt,plugins=..."
        if "version" in logged:
            return (
                f"was built by another version than this {ours}; "
                "build it again with this one, or install the one that built it"
            )
        return f"cannot be loaded by {ours}, which needs a whole plan built for this kind of GPU"


def _open_plugin(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)  # The library registers its plugins as it loads.
    except OSError as error:
        raise ShoalError(f"--backend-config: plugin {path!r} cannot be loaded: {error}") from None


def _import_tensorrt() -> Any:
    for name in _MODULES:
        try:
            trt = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            raise ShoalError(f"{name} cannot be imported: {error}", Code.UNAVAILABLE) from None
        if trt.__version__.split(".")[0] not in _MAJOR_VERSIONS:
            problem = f"Shoal needs TensorRT 10 or 11, and {trt.__version__} is installed"
            raise ShoalError(problem, Code.UNAVAILABLE)
        return trt
    raise ShoalError(f"TensorRT is not installed; {_INSTALL}", Code.UNAVAILABLE)
