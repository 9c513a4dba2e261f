"""What a model can ask of the server: logging, its own folder, and loading other models."""

import logging
from enum import IntEnum
from typing import Final

from shoal.workers.backends.python.pb_utils.errors import (
    TritonModelException,
    as_name,
    as_text,
    wrong_type,
)
from shoal.workers.backends.python.pb_utils.runtime import asking_host, runtime

_log: Final = logging.getLogger("shoal.model")


class _LogLevel(IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    """Writes to the server's log. Models use the class itself, not an instance."""

    LogLevel: Final = _LogLevel
    VERBOSE: Final = _LogLevel.VERBOSE
    INFO: Final = _LogLevel.INFO
    WARNING: Final = _LogLevel.WARNING
    ERROR: Final = _LogLevel.ERROR

    @staticmethod
    def log(message: str, level: _LogLevel = _LogLevel.INFO) -> None:
        if not isinstance(level, _LogLevel):
            raise wrong_type("level", "Logger.VERBOSE, INFO, WARNING or ERROR", level)
        _write(level, message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _write(_LogLevel.VERBOSE, message)

    @staticmethod
    def log_info(message: str) -> None:
        _write(_LogLevel.INFO, message)

    @staticmethod
    def log_warn(message: str) -> None:
        _write(_LogLevel.WARNING, message)

    @staticmethod
    def log_error(message: str) -> None:
        _write(_LogLevel.ERROR, message)

    log_warning = log_warn


def _write(level: _LogLevel, message: str) -> None:
    text = as_text(message, "a log message")
    _log.log(int(level), text, stacklevel=3)  # The record names the model's own line.


def get_model_dir() -> str:
    """The folder of the model version that is being served."""
    if runtime.model_dir is None:
        raise TritonModelException("get_model_dir needs a model to have been loaded")
    return str(runtime.model_dir)


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    """Load a model, as the repository API does. The keys of `files` are `file:PATH`."""
    name, config = as_name(model_name, "model_name"), as_text(config, "config")
    if not isinstance(files, dict | None):
        raise TritonModelException(f"files must be a dict, not {type(files).__name__}")
    paths = {key.removeprefix("file:"): data for key, data in (files or {}).items()}
    with asking_host() as host:
        host.load_model(name, config, paths)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    with asking_host() as host:
        host.unload_model(as_name(model_name, "model_name"), bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    if model_version is None:
        raise wrong_type("model_version", "a string", model_version)
    name, version = as_text(model_name, "model_name"), str(model_version)
    if version and not (version.isascii() and version.isdigit()):
        raise TritonModelException(f"model_version must be a number, not {model_version!r}")
    with asking_host() as host:
        return bool(name) and host.is_model_ready(name, int(version) if version else None)
