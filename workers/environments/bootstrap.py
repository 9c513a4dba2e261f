"""The script that an environment's Python runs: `bootstrap.py BORROWED MODULE [ARGUMENT ...]`.

Shoal is not installed in the environment, so this script imports only the standard library.
BORROWED is a JSON object that maps the name of a package to the server's folder that holds it.
Those folders are not put on `sys.path`, which would show the model every package of the server's.
"""

import json
import runpy
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder


class _ServerPackageFinder:
    """An import finder that looks for each named package in one given folder."""

    def __init__(self, folders: Mapping[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def main() -> None:
    _, borrowed, module, *arguments = sys.argv
    folders = json.loads(borrowed)
    # The environment's own packages take precedence, except that Shoal must always be the server's:
    # a worker has to match its scheduler.
    sys.meta_path.insert(0, _ServerPackageFinder({"shoal": folders.pop("shoal")}))
    sys.meta_path.append(_ServerPackageFinder(folders))
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
