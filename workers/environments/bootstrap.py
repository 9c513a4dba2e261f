"""The script that an environment's Python runs: `bootstrap.py LOANS MODULE [ARGUMENT ...]`.

Shoal is not installed there, so this imports only the standard library. LOANS is a JSON object,
from the name of a package to the server's folder that holds it. Only those names are looked for
there: on `sys.path`, the folder would show the model every package that the server has.
"""

import json
import runpy
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder


class _Lender:
    def __init__(self, folders: Mapping[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def main() -> None:
    _, loans, module, *arguments = sys.argv
    folders = json.loads(loans)
    # The environment's packages come first, but for Shoal: a worker must match its scheduler.
    sys.meta_path.insert(0, _Lender({"shoal": folders.pop("shoal")}))
    sys.meta_path.append(_Lender(folders))
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
