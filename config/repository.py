"""The model repositories of a server: which models they hold, and what each one says.

This leads to protobuf and Triton's schemas, so only the scheduler and the CLI import it.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from shoal.config.errors import Code, ShoalError
from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.config.source import read_source


class Repository:
    """One or more folders of models. Every call looks at the disk anew."""

    def __init__(
        self,
        roots: Sequence[str],
        config_name: str = "",
        auto_complete: bool = True,
        backend_directory: str = "",
    ) -> None:
        self._roots = list(dict.fromkeys(Path(root).absolute() for root in roots))
        self._config_name = config_name
        self._auto_complete = auto_complete
        self._backend_directory = backend_directory

    def names(self) -> list[str]:
        """The models of all roots, sorted. Raises `ShoalError` if a root cannot be listed."""
        names: set[str] = set()
        for root in self._roots:
            try:
                names.update(path.name for path in root.iterdir() if _is_model(path))
            except OSError as error:
                message = f"cannot read the model repository {root.name}: {error.strerror}"
                raise ShoalError(message, Code.UNAVAILABLE) from None
        # A name that is not UTF-8 cannot be sent anywhere as it is. `read` will not find it.
        return sorted(os.fsencode(name).decode(errors="replace") for name in names)

    def read(self, name: str, override: Override | None = None) -> ModelSource | BrokenModel:
        """The model as it is now, or why it cannot be loaded. The reason has no absolute path."""
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            return BrokenModel(name, f"{name!r} is not a model name: use the name of its folder")

        if override and override.directory:
            directories = [Path(override.directory)]
        else:
            directories = [root / name for root in self._roots if _is_model(root / name)]
        if not directories:
            return BrokenModel(name, f"there is no model called {name!r} in the repository")
        if len(directories) > 1:
            reason = f"{len(directories)} repositories have a model called {name!r}"
            return BrokenModel(name, f"{reason}; remove or rename all but one")

        return read_source(
            name,
            directories[0],
            shown_as=Path(name),
            config_name=self._config_name,
            config_json=override.config_json if override else "",
            auto_complete=self._auto_complete,
            backend_directory=self._backend_directory,
        )


def _is_model(path: Path) -> bool:
    # Unlike `Path.is_dir`, this is false for every error, such as a name that is too long.
    return not path.name.startswith(".") and os.path.isdir(path)  # noqa: PTH112
