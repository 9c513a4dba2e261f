"""The repository on disk: a link, which the server is given, to a folder of models."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from bench.soak.releases import marked
from bench.soak.releases.marked import Files


class Repository:
    def __init__(self, other_models: Path, scratch: Path) -> None:
        self.link = scratch / "models"
        self._folders = (scratch / f"models-{number}" for number in count(1))
        self._deployed = marked.unchanging_files()  # What the marked models' files should hold.
        for group in marked.GROUPS:
            self._deployed |= group.files(marked.FIRST_RELEASE)
        self._point_at(self._copy(other_models, self._deployed))

    def models(self) -> list[str]:
        return [config.parent.name for config in self.link.glob("*/config.pbtxt")]

    # Deployments. They stay in the repository until the next one.

    def deploy_in_place(self, files: Files, keep_times: bool = False) -> None:
        self._deployed |= files
        _write(self.link, files, keep_times)

    def deploy_by_link(self, files: Files) -> None:
        self._deployed |= files
        old = self.link.resolve()
        self._point_at(self._copy(old, files))
        shutil.rmtree(old)

    # Damage. Each kind lasts for a `with` block, and then the deployed bytes are back.

    @contextmanager
    def overwritten(self, files: Files, keep_times: bool = False) -> Iterator[None]:
        _write(self.link, files, keep_times)
        yield
        _write(self.link, self._deployed, keep_times)

    @contextmanager
    def truncated(self) -> Iterator[None]:
        for path in self._deployed:
            os.truncate(self.link / path, 0)
        yield
        _write(self.link, self._deployed)

    @contextmanager
    def deleted(self) -> Iterator[None]:
        """The whole repository, with the models that are not marked."""
        folder = self.link.resolve()
        backup = self._copy(folder, {})
        shutil.rmtree(folder)
        yield
        backup.rename(folder)

    @contextmanager
    def swapped(self, files: Files) -> Iterator[None]:
        folder = self.link.resolve()
        other = self._copy(folder, files)
        self._point_at(other)
        yield
        self._point_at(folder)
        shutil.rmtree(other)

    def _copy(self, source: Path, changes: Files) -> Path:
        folder = shutil.copytree(source, next(self._folders))
        _write(folder, changes)
        return folder

    def _point_at(self, folder: Path) -> None:
        staged = self.link.with_suffix(".new")
        staged.symlink_to(folder)
        staged.replace(self.link)


def _write(folder: Path, files: Files, keep_times: bool = False) -> None:
    """Write into the existing inode, as `cp` does, so that a mapping or a hard link sees it."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch()
        before = path.stat()
        with path.open("r+b") as file:
            file.write(content)
            file.truncate()
        if keep_times:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
