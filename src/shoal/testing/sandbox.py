"""Lets models that each expect a process of their own take turns in one."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from shoal.workers.backends.python.pb_utils.runtime import runtime


class ModuleSandbox:
    """One model's modules, its part of `sys.path`, and its state in `pb_utils.runtime`.

    Only one sandbox is entered at a time. It stays entered until another is, so that the model's
    threads go on working between the test's calls.
    """

    _current: ClassVar["ModuleSandbox | None"] = None

    def __init__(self, *folders: Path) -> None:
        """`folders` are those that loading the model adds to `sys.path`."""
        self._folders = folders
        self._path: list[str] = []
        self._modules: dict[str, ModuleType] = {}
        self._runtime = vars(type(runtime)())
        self._dont_write_bytecode = sys.dont_write_bytecode
        self._modules_before: set[str] = set()

    def enter(self) -> None:
        """Put this model's modules and state in place, after taking out any other model's."""
        if ModuleSandbox._current is self:
            return
        if ModuleSandbox._current is not None:
            ModuleSandbox._current.leave()
        ModuleSandbox._current = self
        self._modules_before = set(sys.modules)
        sys.modules |= self._modules
        sys.path += self._path
        importlib.invalidate_caches()  # Tests write their models moments before they load them.
        self._swap_settings()

    def leave(self) -> None:
        """Take this model's modules and state out of the process, and keep them for `enter`."""
        if ModuleSandbox._current is not self:
            return
        ModuleSandbox._current = None
        added = sys.modules.keys() - self._modules_before
        packages = {name for name in added if self._is_models_module(sys.modules[name])}
        own = {name for name in added if name.partition(".")[0] in packages}
        self._modules = {name: sys.modules.pop(name) for name in own | self._modules.keys()}
        self._path = [str(folder) for folder in self._folders if str(folder) in sys.path]
        for entry in self._path:
            sys.path.remove(entry)
        self._swap_settings()

    def _is_models_module(self, module: ModuleType) -> bool:
        """Whether `module` lies directly in one of the model's folders."""
        attributes = getattr(module, "__dict__", {})  # Some modules import more on `getattr`.
        if (spec := attributes.get("__spec__")) is None or "." in spec.name:
            return False
        places = spec.submodule_search_locations or [spec.origin or ""]
        return any(Path(place).parent in self._folders for place in places)

    def _swap_settings(self) -> None:
        """Exchange the process's `runtime` and bytecode setting with the saved ones."""
        present = dict(vars(runtime))
        vars(runtime).update(self._runtime)
        self._runtime = present
        saved, self._dont_write_bytecode = self._dont_write_bytecode, sys.dont_write_bytecode
        sys.dont_write_bytecode = saved
