"""Finds and checks an environment's Python, and builds the command that runs Shoal in it."""

import json
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Final

import msgspec

from shoal.errors import ShoalError
from shoal.workers.environments import bootstrap

logger = logging.getLogger(__name__)

_OLDEST_PYTHON: Final = (3, 11)
# The packages that a worker imports, each with its name for pip.
_REQUIRED: Final = {"numpy": "numpy", "msgspec": "msgspec", "posix_ipc": "posix-ipc"}
# The packages that an environment may borrow from the server. NumPy is not one, because the model's
# packages were built for the NumPy that they came with.
_BORROWABLE: Final = ("msgspec", "posix_ipc", "ml_dtypes")
_SERVERS_OWN_VARIABLES: Final = ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")

# Prints a `_PythonInfo` as its last line. It must run on any Python 3, however old.
_INFO_SCRIPT: Final = """
import importlib.util, json, sys, sysconfig
print()
print(json.dumps({
    "version": sys.version_info[:2],
    "abi": sysconfig.get_config_var("EXT_SUFFIX"),
    "modules": [name for name in sys.argv[1:] if importlib.util.find_spec(name)],
}))
"""
# `conda create` writes no bin/activate, but its packages may still bring scripts.
_ACTIVATION: Final = """
if [ -f "$0/bin/activate" ]; then
    . "$0/bin/activate" >&2 || exit
elif [ -d "$0/conda-meta" ]; then
    export CONDA_PREFIX="$0"
    for script in "$0"/etc/conda/activate.d/*.sh; do [ -f "$script" ] && . "$script" >&2; done
fi
command -p env -0
"""


class _PythonInfo(msgspec.Struct, frozen=True):
    version: tuple[int, int]
    abi: str
    modules: frozenset[str]


class Interpreter:
    """The Python of one environment.

    The constructor raises `ShoalError`, naming what is missing, if it cannot run a worker.
    """

    def __init__(self, root: Path) -> None:
        self._python = str(find_python(root))
        self.variables = activated(root)
        self._borrowed = _packages_to_borrow(self._ask_for_info())

    def command(self, module: str, *arguments: str) -> list[str]:
        """Return a command like `python -m module` that can import the borrowed packages too."""
        return [
            self._python,
            "-P",
            bootstrap.__file__,
            json.dumps(self._borrowed),
            module,
            *arguments,
        ]

    def try_importing(self, module: str) -> None:
        """Raise `ShoalError` if the import fails. After the exec, nothing could report that."""
        _run(self.command(module), self.variables, "a worker cannot start in it")

    def _ask_for_info(self) -> _PythonInfo:
        argv = [self._python, "-c", _INFO_SCRIPT, *_REQUIRED]
        # Run in `/`, because an old Python has no -P to keep the current folder off its path.
        output = _run(argv, self.variables, "its Python does not start", folder="/")
        return msgspec.json.decode(output.splitlines()[-1], type=_PythonInfo)


def find_python(root: Path) -> Path:
    candidates = [root / "bin" / name for name in ("python3", "python")]
    for python in candidates:
        if python.exists():
            return python
    if any(python.is_symlink() for python in candidates):
        raise ShoalError(
            "its bin/python is a link to a Python that this machine does not have; "
            "make the environment here, or pack one with conda-pack, which includes Python"
        )
    raise ShoalError("it has no bin/python; name a virtual or conda environment, or its archive")


def activated(root: Path) -> dict[str, str]:
    """Return the server's environment variables as they are once `root` has been activated."""
    variables = {key: text for key, text in os.environ.items() if key not in _SERVERS_OWN_VARIABLES}
    if bash := shutil.which("bash"):
        output = _run([bash, "-c", _ACTIVATION, str(root)], variables, "its bin/activate failed")
        pairs = (os.fsdecode(entry).partition("=") for entry in output.split(b"\0") if entry)
        variables = {key: text for key, _, text in pairs}
    # A virtual environment's script names the path at which it was made, and it may have moved.
    for key, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
        variables[key] = os.pathsep.join(filter(None, (str(root / folder), variables.get(key))))
    return variables | {"PYTHONNOUSERSITE": "1"}


def _packages_to_borrow(info: _PythonInfo) -> dict[str, str]:
    """Map each package that the environment may borrow to the server's folder that holds it.

    Raise `ShoalError` if the environment could not run a worker even with those.
    """
    theirs, ours = _dotted(info.version), _dotted(sys.version_info[:2])
    if info.version < _OLDEST_PYTHON:
        raise ShoalError(
            f"it has Python {theirs}, and a worker needs {_dotted(_OLDEST_PYTHON)} or later; "
            f"make it again with Python {ours}, numpy and the model's packages"
        )
    # Shoal is pure Python. The other packages are compiled for one version of Python.
    same_python = info.abi == sysconfig.get_config_var("EXT_SUFFIX")
    borrowed = _locations(("shoal", *_BORROWABLE) if same_python else ("shoal",))
    if missing := [
        pip for name, pip in _REQUIRED.items() if name not in {*info.modules, *borrowed}
    ]:
        why = "" if same_python else f" (it has Python {theirs}, and the server {ours})"
        raise ShoalError(
            f"it lacks {', '.join(missing)}{why}; "
            f"run its bin/python -m pip install {' '.join(missing)}"
        )
    return borrowed


def _locations(names: Iterable[str]) -> dict[str, str]:
    locations = {}
    for name in names:
        if (spec := find_spec(name)) and spec.origin:
            is_package = spec.submodule_search_locations is not None
            locations[name] = str(Path(spec.origin).parents[is_package])
    return locations


def _run(
    argv: Sequence[str], variables: Mapping[str, str], failure: str, folder: str | None = None
) -> bytes:
    try:
        process = subprocess.run(argv, env=variables, cwd=folder, capture_output=True)
    except OSError as error:
        raise ShoalError(f"{failure}: {error.strerror}") from None
    if process.returncode:
        stderr = process.stderr.decode(errors="replace").strip()
        logger.error("%s:\n%s", failure, stderr)
        last_line = stderr.rpartition("\n")[2] or f"status {process.returncode}"
        raise ShoalError(f"{failure}: {last_line}")
    return process.stdout


def _dotted(version: Iterable[object]) -> str:
    return ".".join(map(str, version))
