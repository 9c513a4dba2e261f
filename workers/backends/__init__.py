"""Backends: subclasses of `Backend`, registered under the entry-point group `shoal.backends`."""

from importlib.metadata import entry_points

from shoal.config.errors import Code, ConfigError, ShoalError
from shoal.config.model import Config, InstanceSpec, ModelSpec, TensorSpec
from shoal.workers.backends.interface import Backend, Context, Request, Response

__all__ = [
    "Backend",
    "Code",
    "Config",
    "ConfigError",
    "Context",
    "InstanceSpec",
    "ModelSpec",
    "Request",
    "Response",
    "ShoalError",
    "TensorSpec",
    "find_backend",
]


def find_backend(name: str) -> type[Backend]:
    installed = entry_points(group="shoal.backends")
    if name not in installed.names:
        mend = f"use one of the installed backends: {', '.join(sorted(installed.names))}"
        raise ConfigError(f"there is no backend called {name!r}", ("backend",), mend)
    backend: type[Backend] = installed[name].load()
    return backend
