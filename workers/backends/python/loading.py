"""Imports a model's code, and says where in that code a load went wrong."""

import importlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from shoal.errors import Code, ConfigError, ShoalError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.python import pb_utils
from shoal.workers.backends.python.imports import prepare_imports
from shoal.workers.backends.python.pb_utils.runtime import runtime
from shoal.workers.process.forks import exit_if_forked

_log: Final = logging.getLogger(__name__)


def import_model_class(context: Context, filename: str, owns_process: bool) -> type[Any]:
    """Import `filename` as Triton does, as `1.model` for version 1. Call this only once.

    A backend that is written in Python takes the file's place, and is imported as `model`.
    `owns_process` says that the process is the model's alone, so its imports may be patched.
    """
    if context.backend_file:
        path, folders = Path(Path(context.backend_file).name), [Path(context.backend_file).parent]
    else:
        path = _model_file(context, filename)
        folders = [context.version_directory, context.directory]

    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = pb_utils
    runtime.model_dir = context.version_directory
    if owns_process:
        prepare_imports(path.with_suffix("").parts[0], folders)
    sys.path += map(str, folders)
    # Write no .pyc files: the folder is the user's, and a change to it can start a reload.
    sys.dont_write_bytecode = True
    with locating_errors(context):
        module = importlib.import_module(".".join(path.with_suffix("").parts))

    model_class: type[Any] | None = getattr(module, "TritonPythonModel", None)
    if model_class is None:
        raise ShoalError(f"{path} must define a class called TritonPythonModel", Code.INTERNAL)
    if not hasattr(model_class, "execute"):
        raise ShoalError(f"{path}: TritonPythonModel must have an execute method", Code.INTERNAL)
    return model_class


def _model_file(context: Context, filename: str) -> Path:
    path = Path(str(context.version), filename)
    if path.suffix != ".py":
        raise ConfigError(
            f"{filename!r} is not a Python file",
            ("default_model_filename",),
            "name a file that ends in .py",
        )
    if not (context.directory / path).is_file():
        raise ShoalError(f"the model's folder has no file {path}", Code.NOT_FOUND)
    return path


@contextmanager
def locating_errors(context: Context) -> Iterator[None]:
    """Turn an exception from the model's code into an error that names its file and line."""
    pid = os.getpid()
    try:
        try:
            yield
        finally:
            exit_if_forked(pid)
    except (Exception, SystemExit) as error:
        _log.exception("the model's code failed while loading")
        # A backend's file is shown with the folder that names it.
        home = Path(context.backend_file).parents[1] if context.backend_file else context.directory
        raise ShoalError(_describe(error, home), Code.INTERNAL) from error


def _describe(error: BaseException, directory: Path) -> str:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    detail = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        detail = error.msg
    cause = f"{type(error).__name__}: {detail}" if detail else type(error).__name__
    # Name the innermost line of the model's own code. A library's line would not show what to fix.
    for filename, line in reversed(places):
        if (path := Path(filename).absolute()).is_relative_to(directory.absolute()):
            return f"{path.relative_to(directory.absolute())}, line {line}: {cause}"
    return cause
