"""Imports a library that comes with one of Shoal's extras."""

import importlib
from typing import Any

from shoal.errors import Code, ShoalError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise a `ShoalError` that says to install the extra called `extra`."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # OSError means that a shared library is missing.
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            hint = f"install Shoal's extra `{extra}`: pip install '/path/to/shoal[{extra}]'"
            raise ShoalError(f"{module} is not installed; {hint}", Code.UNAVAILABLE) from None
        message = f"{module} is installed, but cannot be imported: {error}"
        raise ShoalError(message, Code.UNAVAILABLE) from None
