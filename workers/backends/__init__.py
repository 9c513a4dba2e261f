"""Backends: subclasses of `Backend`, registered under the entry-point group `shoal.backends`."""

from importlib.metadata import entry_points

from shoal.config.model import Config, InstanceSpec, ModelSource, ModelSpec, TensorSpec
from shoal.config.repository.runtimes import BACKEND_ENTRY_POINTS
from shoal.errors import Code, ConfigError, ShoalError
from shoal.workers.backends.interface import (
    Backend,
    Call,
    Context,
    Host,
    Later,
    Request,
    Response,
    Result,
    Stream,
)

__all__ = [
    "Backend",
    "Call",
    "Code",
    "Config",
    "ConfigError",
    "Context",
    "Host",
    "InstanceSpec",
    "Later",
    "ModelSpec",
    "Request",
    "Response",
    "Result",
    "ShoalError",
    "Stream",
    "TensorSpec",
    "backend_for",
    "find_backend",
]


def backend_for(source: ModelSource) -> type[Backend]:
    # Shoal's entry points are not installed in a model's own environment.
    if source.backend_file or source.environment:
        from shoal.workers.backends.python import PythonBackend

        return PythonBackend
    return find_backend(source.backend)


def find_backend(name: str) -> type[Backend]:
    installed = entry_points(group=BACKEND_ENTRY_POINTS)
    if name not in installed.names:
        hint = f"use one of the installed backends: {', '.join(sorted(installed.names))}"
        hint += f"; or give --backend-directory a folder that holds {name}/model.py"
        raise ConfigError(f"there is no backend called {name!r}", ("backend",), hint)
    backend: type[Backend] = installed[name].load()
    return backend
