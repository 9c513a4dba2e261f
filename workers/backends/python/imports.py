"""Lets a model in a worker import what it would under Triton."""

import builtins
import importlib
import stat
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Final

# What a worker has imported and Triton has not. A model may have its own module of such a name.
_WORKERS_PACKAGES: Final = ("shoal", "msgspec", "posix_ipc", "ml_dtypes", "psutil")
# The same goes for these, which are installed only because other parts of Shoal need them.
_SERVERS_PACKAGES: Final = (
    *("falcon", "grpc", "grpc_health", "gunicorn", "httptools", "orjson", "pynvml", "rich"),
    *("simdjson", "tritonclient", "uvloop"),
)
# The parts of a Python model's worker that are otherwise imported only when they are first needed.
_LATE_MODULES: Final = (
    "shoal.workers.backends.python.event_loop",
    "shoal.workers.cuda.driver",
    "shoal.workers.backends.python.pb_utils.device_tensor",
)


def prepare_imports(model_name: str, model_folders: Sequence[Path]) -> None:
    """Call it once, before importing the model, whose top-level module is `model_name`."""
    first = _working_folder()
    folders = [str(folder) for folder in (*first, *model_folders)]
    names = (*_WORKERS_PACKAGES, *_SERVERS_PACKAGES)
    own = {name: folders for name in names if _has_own(name, folders)}
    if not own.keys().isdisjoint(_WORKERS_PACKAGES):
        _set_aside(own)
    # The working folder may hold another model's `1/model.py`, which must not be taken for this.
    if first:
        own[model_name] = [str(model_folders[-1])]
    if own:
        sys.meta_path.insert(0, _OwnFinder(own))
    sys.path[:0] = map(str, first)


def _working_folder() -> list[Path]:
    """Triton looks there first. Not so if any user could put code there, as in /tmp.

    Nor in Shoal's own checkout, whose `config` and `workers` would hide a model's.
    """
    with suppress(OSError):  # It may have been removed.
        folder = Path.cwd()
        if not (folder.stat().st_mode & stat.S_IWOTH or (folder / "src/shoal").is_dir()):
            return [folder]
    return []


def _has_own(name: str, folders: list[str]) -> bool:
    spec = PathFinder.find_spec(name, folders)
    if spec is None or spec.origin is None:  # A mere folder of that name hides nothing.
        return False
    return spec.origin != getattr(sys.modules.get(name), "__file__", None)


class _OwnFinder:
    """Looks for some names in given folders, ahead of `sys.path`."""

    def __init__(self, folders: Mapping[str, list[str]]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, self._folders[name]) if name in self._folders else None
        if spec is not None and spec.origin is None:  # Or its folders would follow `sys.path`.
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        return spec


def _set_aside(own: Collection[str]) -> None:
    """Give these names to the model's modules. The worker's code goes on getting the worker's."""
    for name in _LATE_MODULES:
        importlib.import_module(name)
    workers = {
        name: module
        for name, module in sys.modules.items()
        if name.partition(".")[0] in _WORKERS_PACKAGES
    }
    namespaces = {id(vars(module)) for module in workers.values()}
    for name in workers:
        if name.partition(".")[0] in own:
            del sys.modules[name]
    ordinary_import = builtins.__import__

    def import_by_caller(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if id(globals) in namespaces and not level and name in workers:
            return workers[name if fromlist else name.partition(".")[0]]
        return ordinary_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_by_caller
