"""Code that runs at the start of the Python processes that a worker starts.

A model's child process or an engine may use any Python, in which Shoal is not installed. With this
folder on its PYTHONPATH, that Python imports `sitecustomize` from here, which installs whichever of
the other two modules the environment calls for. So these modules import only the standard library,
and their names start with `shoal_` so that they hide none of the program's own.
"""

import os
from collections.abc import Mapping
from pathlib import Path


def python_path(variables: Mapping[str, str]) -> str:
    """Return the PYTHONPATH in `variables`, with this folder put first."""
    own = str(Path(__file__).parent)
    others = variables.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join([own, *(folder for folder in others if folder not in ("", own))])
