"""Lets a model in a worker import the same modules that it would under Triton.

A worker has imported packages that Triton's Python backend has not, and a model may have a module
of its own with one of those names. The model must then get its own, and the worker must keep the
installed one.
"""

import builtins
import importlib
import stat
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Final

# The packages that a worker has imported before it loads a model.
_WORKERS_PACKAGES: Final = ("shoal", "msgspec", "posix_ipc", "ml_dtypes", "psutil")
# The packages that a worker does not import, but that are installed because Shoal needs them.
_SERVERS_PACKAGES: Final = (
    *("falcon", "gunicorn", "httptools", "ngh2", "orjson"),
    *("prometheus_client", "pynvml", "rich", "simdjson", "tritonclient", "uvloop"),
)
# Modules that a worker imports only on first use. They must be imported before the model takes over
# a name that they need.
_LATE_MODULES: Final = (
    "shoal.workers.backends.python.event_loop",
    "shoal.workers.cuda.driver",
    "shoal.workers.backends.python.pb_utils.device_memory",
)


def prepare_imports(model_name: str, model_folders: Sequence[Path]) -> None:
    """Call once, before importing the model, whose top-level module is `model_name`."""
    first = _current_folder()
    folders = [str(folder) for folder in (*first, *model_folders)]
    names = (*_WORKERS_PACKAGES, *_SERVERS_PACKAGES)
    own = {name: folders for name in names if _model_has_module(name, folders)}
    if not own.keys().isdisjoint(_WORKERS_PACKAGES):
        _give_names_to_model(own)
    # The current folder may hold another model's `1/model.py`, which must not be imported instead.
    if first:
        own[model_name] = [str(model_folders[-1])]
    if own:
        sys.meta_path.insert(0, _ModelModuleFinder(own))
    sys.path[:0] = map(str, first)


def _current_folder() -> list[Path]:
    """Return the current folder, where Triton looks for modules first, if it is safe to search.

    It is not safe if any user could put code there, as in /tmp. Shoal's own checkout is left out
    too, because its `config` and `workers` would hide a model's.
    """
    with suppress(OSError):  # It may have been removed.
        folder = Path.cwd()
        if not (folder.stat().st_mode & stat.S_IWOTH or (folder / "src/shoal").is_dir()):
            return [folder]
    return []


def _model_has_module(name: str, folders: list[str]) -> bool:
    spec = PathFinder.find_spec(name, folders)
    if spec is None or spec.origin is None:  # A folder with no `__init__.py` hides no package.
        return False
    return spec.origin != getattr(sys.modules.get(name), "__file__", None)


class _ModelModuleFinder:
    """An import finder that looks for certain names in given folders, ahead of `sys.path`."""

    def __init__(self, folders: Mapping[str, list[str]]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, self._folders[name]) if name in self._folders else None
        # Fix a namespace package's folders, or Python would recompute them from `sys.path`.
        if spec is not None and spec.origin is None:
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        return spec


def _give_names_to_model(own: Collection[str]) -> None:
    """Free these package names for the model's modules.

    The worker's modules are taken out of `sys.modules`, and `__import__` is patched so that the
    worker's own code still gets them.
    """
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
