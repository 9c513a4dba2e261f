"""Python environments for models that name one in `EXECUTION_ENV_PATH`."""

import sys
import tarfile
import venv
from pathlib import Path

import numpy as np

SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


def make_environment(root, *, numpy=True, **modules):
    """Make one as for Triton: Python, NumPy and the model's packages, and nothing of Shoal's.

    `modules` has the source of each module to install, by name.
    """
    venv.create(root, symlinks=True)
    for package in Path(np.__file__).parents[1].glob("numpy*") if numpy else ():
        (root / SITE / package.name).symlink_to(package)
    for name, code in modules.items():
        (root / SITE / f"{name}.py").write_text(code)
    return root


def pack(root, archive):
    """Archive the contents of the environment, as conda-pack does."""
    with tarfile.open(archive, "w:gz") as file:
        file.add(root, ".")
    return archive
