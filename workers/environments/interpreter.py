"""An environment's Python: its variables, what it lacks, and how to run Shoal with it."""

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
# What a worker imports, and what pip calls it.
_REQUIRED: Final = {"numpy": "numpy", "msgspec": "msgspec", "posix_ipc": "posix-ipc"}
# NumPy is never lent: the model's packages were built for the one that they came with.
_LENDABLE: Final = ("msgspec", "posix_ipc", "ml_dtypes")
_SERVERS_OWN_VARIABLES: Final = ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")

# Any Python 3 can run this.
_SURVEY: Final = """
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


class _Survey(msgspec.Struct, frozen=True):
    version: tuple[int, int]
    abi: str
    modules: frozenset[str]


class Interpreter:
    """Raises `ShoalError`, naming what is missing, unless the environment can run a worker."""

    def __init__(self, root: Path) -> None:
        self._python = str(find_python(root))
        self.variables = activated(root)
        self._lent = _loans(self._survey())

    def command(self, module: str, *arguments: str) -> list[str]:
        """Like `python -m module`, with the server's packages that this Python borrows."""
        return [self._python, "-P", bootstrap.__file__, json.dumps(self._lent), module, *arguments]

    def try_importing(self, module: str) -> None:
        """Find a broken package now: after the exec, nothing would be left to report it."""
        _run(self.command(module), self.variables, "a worker cannot start in it")

    def _survey(self) -> _Survey:
        argv = [self._python, "-c", _SURVEY, *_REQUIRED]
        # In the root folder, because an old Python has no -P to keep this one off its path.
        output = _run(argv, self.variables, "its Python does not start", folder="/")
        return msgspec.json.decode(output.splitlines()[-1], type=_Survey)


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
    """The server's variables, as activating the environment leaves them."""
    variables = {key: text for key, text in os.environ.items() if key not in _SERVERS_OWN_VARIABLES}
    if bash := shutil.which("bash"):
        output = _run([bash, "-c", _ACTIVATION, str(root)], variables, "its bin/activate failed")
        pairs = (os.fsdecode(entry).partition("=") for entry in output.split(b"\0") if entry)
        variables = {key: text for key, _, text in pairs}
    # A virtual environment's script has the path that it was made at, and it may have moved since.
    for key, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
        variables[key] = os.pathsep.join(filter(None, (str(root / folder), variables.get(key))))
    return variables | {"PYTHONNOUSERSITE": "1"}


def _loans(survey: _Survey) -> dict[str, str]:
    """For each package that the environment may borrow, the server's folder that holds it."""
    theirs, ours = _dotted(survey.version), _dotted(sys.version_info[:2])
    if survey.version < _OLDEST_PYTHON:
        raise ShoalError(
            f"it has Python {theirs}, and a worker needs {_dotted(_OLDEST_PYTHON)} or later; "
            f"make it again with Python {ours}, numpy and the model's packages"
        )
    # Shoal is pure Python. The others are compiled for one version.
    same_python = survey.abi == sysconfig.get_config_var("EXT_SUFFIX")
    lent = _locations(("shoal", *_LENDABLE) if same_python else ("shoal",))
    if missing := [pip for name, pip in _REQUIRED.items() if name not in {*survey.modules, *lent}]:
        why = "" if same_python else f" (it has Python {theirs}, and the server {ours})"
        raise ShoalError(
            f"it lacks {', '.join(missing)}{why}; "
            f"run its bin/python -m pip install {' '.join(missing)}"
        )
    return lent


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
        said = process.stderr.decode(errors="replace").strip()
        logger.error("%s:\n%s", failure, said)
        last_line = said.rpartition("\n")[2] or f"status {process.returncode}"
        raise ShoalError(f"{failure}: {last_line}")
    return process.stdout


def _dotted(version: Iterable[object]) -> str:
    return ".".join(map(str, version))
