"""Finds the Python that a model names outside its own code: an environment, or a backend's file."""

import os
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path

from shoal.config.model import Config
from shoal.config.sections.platforms import ENGINES, PYTHON_RUNTIME, runs_engine, runs_python
from shoal.config.sections.steps import is_ensemble
from shoal.errors import ConfigError

BACKEND_ENTRY_POINTS = "shoal.backends"
ENVIRONMENT_KEY = "EXECUTION_ENV_PATH"
ENVIRONMENT_FIELD = ("parameters", ENVIRONMENT_KEY, "string_value")

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"


def backend_file(config: Config, backend_directory: str) -> Path | None:
    """The path of the backend's model.py, if the model's backend is in `--backend-directory`.

    An installed backend of the same name wins, with two exceptions: when `runtime` asks for the
    file, and when the backend is a language-model engine, as Triton's own vLLM backend is such a
    file.
    """
    name, demanded = config["backend"], config["runtime"] == PYTHON_RUNTIME
    if is_ensemble(config) or (config["runtime"] and not demanded):
        return None
    file = Path(backend_directory, name, PYTHON_RUNTIME).absolute()
    # A configuration can come over the network, so its backend must not be able to lead elsewhere.
    confined = "/" not in name and not name.startswith(".")
    if backend_directory and confined and os.path.isfile(file):  # noqa: PTH113
        installed = entry_points(group=BACKEND_ENTRY_POINTS).names
        return file if demanded or name in ENGINES or name not in installed else None
    if demanded and name == "pytorch":  # The PyTorch backend runs a model.py itself.
        if _written_environment(config):
            message = "PyTorch models run in the server's own environment"
            hint = f"install what the model needs there, and remove {ENVIRONMENT_KEY}"
            raise ConfigError(message, ("parameters", ENVIRONMENT_KEY), hint)
    elif demanded:
        message = f"there is no backend called {name!r} that is written in Python"
        hint = f"give --backend-directory a folder that holds {name}/{PYTHON_RUNTIME}"
        raise ConfigError(message, ("runtime",), hint)
    return None


def environment_path(config: Config, directory: Path) -> Path | None:
    """The folder or archive of the environment that the model in `directory` is to run in.

    This does not check that it exists, because the answer would let any client probe the disk.
    """
    written = _written_environment(config)
    if not written or not (runs_python(config) or runs_engine(config)):
        return None
    if "\0" in written or "://" in written:
        hint = f"give a local path, or one that starts with {_MODEL_DIRECTORY}"
        raise ConfigError(f"{ENVIRONMENT_KEY} is not a path", ENVIRONMENT_FIELD, hint)
    return Path(written.replace(_MODEL_DIRECTORY, str(directory))).absolute()


def environment_warnings(config: Config) -> Iterator[ConfigError]:
    if _written_environment(config) and not (runs_python(config) or runs_engine(config)):
        message = "apart from engines, only Python models run in an environment of their own"
        yield ConfigError(message, ("parameters", ENVIRONMENT_KEY))


def _written_environment(config: Config) -> str:
    return str(config["parameters"].get(ENVIRONMENT_KEY, {}).get("string_value", ""))
