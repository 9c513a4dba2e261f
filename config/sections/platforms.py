"""Which backend runs a model, from its `backend`, its `platform` or the name of its file."""

from collections.abc import Collection

from msgspec import Struct

from shoal.config.model import ENSEMBLE, Config
from shoal.config.sections.steps import is_ensemble
from shoal.errors import ConfigError, did_you_mean

PYTHON_RUNTIME = "model.py"  # The `runtime` of a backend that is written in Python.
ENGINES = ("tensorrtllm", "transformers", "vllm")  # Backends that start a language-model server.


class _ModelFormat(Struct, frozen=True):
    """A kind of model file: the backend and platform that run it, and its default name."""

    backend: str
    platform: str  # Empty if the backend has no platform, in which case it accepts any.
    filename: str


# In Triton's order, which settles a version folder that holds more than one of these files.
_FORMATS = (
    _ModelFormat("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    _ModelFormat("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    _ModelFormat("tensorrt", "tensorrt_plan", "model.plan"),
    _ModelFormat("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    _ModelFormat("openvino", "", "model.xml"),
    _ModelFormat("openvino", "", "model.onnx"),
    _ModelFormat("pytorch", "pytorch_libtorch", "model.pt"),
    _ModelFormat("pytorch", "torch_aoti", "model.pt2"),
    _ModelFormat("python", "", "model.py"),
)


def backend_of(config: Config) -> str:
    """The backend's name, or `ENSEMBLE`, for a configuration that `with_backend` returned."""
    return ENSEMBLE if is_ensemble(config) else str(config["backend"])


def runs_python(config: Config) -> bool:
    return bool(config["backend"] == "python" or config["runtime"] == PYTHON_RUNTIME)


def effective_backend(config: Config) -> str:
    """Like `backend_of`, but every backend that is written in Python counts as "python"."""
    return "python" if runs_python(config) else backend_of(config)


def runs_engine(config: Config) -> bool:
    """Whether the model's worker starts a language-model server, such as vLLM."""
    return backend_of(config) in ENGINES and not runs_python(config)


def needs_no_files(config: Config) -> bool:
    return backend_of(config) in (ENSEMBLE, "identity") or runs_engine(config)


def with_backend(config: Config, files: Collection[str]) -> Config:
    """`config` with its backend, platform and model file filled in from whichever are given.

    `files` are the names in a version's folder, which decide if the configuration gives none.
    """
    backend, platform = config["backend"], config["platform"]
    filename = config["default_model_filename"]

    if is_ensemble(config):
        return config if backend else config | {"platform": platform or ENSEMBLE}
    if backend:
        formats = [each for each in _FORMATS if each.backend == backend]
        if not formats:
            return config
        matching = [each for each in formats if not platform or each.platform in (platform, "")]
        if not matching:
            hint = f"remove 'platform', or set it to {formats[0].platform!r}"
            message = f"the backend {backend!r} does not run the platform {platform!r}"
            raise ConfigError(message, ("platform",), hint)
        found = _by_file(matching, filename, files) or matching[0]
        if backend == "pytorch" and config["runtime"] == PYTHON_RUNTIME and PYTHON_RUNTIME in files:
            filename = filename or PYTHON_RUNTIME  # A model.pt beside it holds only weights.
    elif platform:
        matching = [each for each in _FORMATS if each.platform == platform]
        found = next(iter(matching), None) or _by_file(_FORMATS, filename, ()) or _refuse(platform)
    else:
        found = _by_file(_FORMATS, filename, files) or _by_model_name(config)

    if found.backend == "pytorch" and not (filename or found.filename in files):
        # PyTorch's formats are told apart by content, so either name serves either platform.
        filename = next((name for name in ("model.pt", "model.pt2") if name in files), "")
    return config | {
        "backend": found.backend,
        "platform": platform or found.platform,
        "default_model_filename": filename or found.filename,
    }


def _by_file(
    formats: Collection[_ModelFormat], filename: str, files: Collection[str]
) -> _ModelFormat | None:
    names = [filename] if filename else files
    return next((each for each in formats if each.filename in names), None)


def _by_model_name(config: Config) -> _ModelFormat:
    """Triton's last resort: a model called `NAME.BACKEND`."""
    backend = config["name"].partition(".")[2]
    if not backend or config["default_model_filename"]:
        names = ", ".join(dict.fromkeys(each.filename for each in _FORMATS))
        raise ConfigError(
            "cannot tell which backend runs this model",
            ("default_model_filename",),
            f"set 'backend', or give the model in the version folder one of the names {names}",
        )
    return _ModelFormat(backend, "", f"model.{backend}")


def _refuse(platform: str) -> _ModelFormat:
    near = did_you_mean(platform, (ENSEMBLE, *(each.platform for each in _FORMATS)))
    is_backend = any(each.backend == platform for each in _FORMATS)
    hint = f'write backend: "{platform}"' if is_backend else near or "set 'backend' instead"
    raise ConfigError(f"unknown platform {platform!r}", ("platform",), hint)
