"""The command line of a download script."""

import argparse
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path


def copy_models(folder: Path, repository: Path) -> None:
    shutil.copytree(folder, repository, dirs_exist_ok=True)
    for model in folder.iterdir():
        # Git keeps no empty folder, and Triton wants this one even for an ensemble.
        (repository / model.name / "1").mkdir(exist_ok=True)


def build_repository(example: Path, add_downloads: Callable[[Path], None]) -> None:
    """Copy the example's `pipeline` folder, and have `add_downloads` complete the copy."""
    parser = argparse.ArgumentParser(description=add_downloads.__doc__)
    parser.add_argument("--repository", type=Path, default=example / "models")
    repository = parser.parse_args().repository

    copy_models(example / "pipeline", repository)
    add_downloads(repository)

    folder = shlex.quote(str(repository))
    print(f"Serve it:\n  shoal serve --model-repository={folder} --http-address=127.0.0.1")
