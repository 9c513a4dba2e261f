"""Lists the models in a server's repositories, and finds the folder of each.

This module imports protobuf and Triton's schemas, so only the scheduler and the CLI import it.
"""

import os
from collections.abc import Container, Sequence
from pathlib import Path

from msgspec import Struct

from shoal.config.model import BrokenModel, Override
from shoal.config.repository.model_folders import skipped_folders, why_not_a_model
from shoal.errors import Code, ShoalError


class RepositoryContents(Struct, frozen=True):
    """The result of listing the repositories. A *root* is one `--model-repository` folder."""

    # The models' names, sorted, each with the index of the first root that has it.
    roots: dict[str, int]
    skipped: dict[Path, str]  # The folders that are plainly not models, each with the reason.


class Repository:
    """One or more folders of models. Every call looks at the disk anew.

    Links in the folders' own paths are resolved once, so that swapping one cannot give a mix of
    models from two trees.
    """

    def __init__(self, roots: Sequence[str]) -> None:
        self._written = [Path(root).absolute() for root in roots]
        self._roots: dict[Path, int] = {}  # Resolved, each with its place in `roots`.
        for index, root in enumerate(self._written):
            self._roots.setdefault(Path(os.path.realpath(root)), index)

    def contents(self, known: Container[str] = ()) -> RepositoryContents:
        """List the models and the skipped folders. Raises `ShoalError` if a root is unreadable.

        A folder whose name is in `known` is a model even if it is empty.
        """
        found: dict[str, int] = {}
        skipped: dict[Path, str] = {}
        for root, index in self._roots.items():
            try:
                reasons = skipped_folders(folders := sorted(filter(_is_folder, root.iterdir())))
            except OSError as error:
                name = self._written[index].name
                message = f"cannot read the model repository {name}: {error.strerror}"
                raise ShoalError(message, Code.UNAVAILABLE) from None
            for path in folders:
                if path in reasons and path.name not in known:
                    skipped[self._written[index] / path.name] = reasons[path]
                else:
                    # A name that is not UTF-8 cannot go into a message, so its bad bytes are
                    # replaced. `locate` then reports that there is no such model.
                    found.setdefault(os.fsencode(path.name).decode(errors="replace"), index)
        return RepositoryContents(dict(sorted(found.items())), skipped)

    def as_written(self, root: Path) -> Path:
        """The path that the user gave for a resolved root. Any other path is returned as it is."""
        return self._written[self._roots[root]] if root in self._roots else root

    def locate(self, name: str, override: Override | None = None) -> Path | BrokenModel:
        """The model's folder, in a resolved root, or why it has none."""
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            return BrokenModel(name, f"{name!r} is not a model name: use the name of its folder")

        if override and override.directory:
            upload = Path(override.directory)
            return Path(os.path.realpath(upload.parent), upload.name)
        directories = [root / name for root in self._roots if _is_folder(root / name)]
        if len(directories) > 1:
            directories = [one for one in directories if not why_not_a_model(one)] or directories
        if not directories:
            return BrokenModel(name, f"there is no model called {name!r} in the repository")
        if len(directories) > 1:
            reason = f"{len(directories)} repositories have a model called {name!r}"
            return BrokenModel(name, f"{reason}; remove or rename all but one")
        return directories[0]


def _is_folder(path: Path) -> bool:
    # Unlike `Path.is_dir`, this is false for every error, such as a name that is too long.
    return not path.name.startswith(".") and os.path.isdir(path)  # noqa: PTH112
