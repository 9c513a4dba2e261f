"""Reads the repository on a thread, so that a slow disk never holds up a request."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError, quote
from shoal.scheduler.core.events import Scan, Scanned
from shoal.scheduler.store.inventory import WorkingFolder
from shoal.scheduler.store.store import ReleaseStore

logger = logging.getLogger(__name__)


class Scanner:
    """`post` also gets the working folders that the scan has leased from the store."""

    def __init__(
        self,
        settings: Settings,
        store: ReleaseStore,
        uploads: Path,
        post: Callable[[Scanned, list[WorkingFolder]], None],
    ) -> None:
        self._settings = settings
        self._releases = store
        self._uploads = uploads
        self._post = post
        self._skipped: set[Path] = set()  # By the last scan.

    def start(self, scan: Scan) -> None:
        threading.Thread(target=self.run, args=(scan,), daemon=True).start()

    def remove_upload(self, directory: str) -> None:
        folder = Path(directory).parent
        threading.Thread(target=shutil.rmtree, args=(folder, True), daemon=True).start()

    def run(self, scan: Scan) -> None:
        leased: list[WorkingFolder] = []
        try:
            result = self._scan(scan, leased)
        except ShoalError as error:
            result = Scanned(scan.ticket, error=error.message)
        except Exception as error:
            logger.exception("the repository scan failed")
            result = Scanned(scan.ticket, error=f"the repository scan failed: {error}")
        self._post(result, leased)

    def _scan(self, scan: Scan, leased: list[WorkingFolder]) -> Scanned:
        # Imported here: the protobuf schemas take a quarter of a second that Gunicorn can use.
        from shoal.config.repository.scan import Repository

        if scan.everything or scan.names:  # A model's next release must find what it has written.
            self._releases.write_back(at_once=True)
        repository = Repository(self._settings.model_repository)
        # A running model whose folder was emptied has failed to load, and goes on serving. And a
        # load's `config` can make a model of an empty folder.
        contents = repository.contents(known={*self._releases.running_models(), *scan.overrides})
        self._announce(contents.skipped)
        roots = contents.roots
        overrides, upload = scan.overrides, ""
        if scan.files:
            (name,) = scan.names
            upload = str(self._store(name, scan.files))
            overrides = overrides | {name: Override(overrides[name].config_json, upload)}

        def read(name: str) -> ModelSource | BrokenModel:
            directory = repository.locate(name, overrides.get(name))
            if isinstance(directory, BrokenModel):
                return directory
            root = repository.as_written(directory.parent)
            found = self._releases.scan(name, directory, root, overrides.get(name))
            if isinstance(found, WorkingFolder):
                leased.append(found)
                return found.source
            return found

        names = list(roots if scan.everything else scan.names)
        models = []
        for name in names:  # Grows by the steps of each ensemble.
            models.append(model := read(name))
            for used in model.uses if isinstance(model, ModelSource) else ():
                if used not in names and (used in roots or used in overrides):
                    names.append(used)
        self._releases.finish_scan({*roots, *overrides})
        return Scanned(scan.ticket, tuple(roots), tuple(models), upload, roots=roots)

    def _announce(self, skipped: dict[Path, str]) -> None:
        new = [path for path in skipped if path not in self._skipped]
        self._skipped = set(skipped)
        for path in new:
            logger.info("skipping the folder %r: %s", str(path), skipped[path])

    def _store(self, name: str, files: dict[str, bytes]) -> Path:
        """Write uploaded files into a new private folder, and nowhere else."""
        if _parts(name) != (name,) or not name.isprintable():
            raise ShoalError(f"{quote(name)} cannot be the name of a model")
        paths = {path: _parts(path) for path in files}
        try:
            self._uploads.mkdir(mode=0o700, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._uploads))
        except OSError as error:
            raise ShoalError(f"cannot store the upload: {error.strerror}") from error
        for path, parts in paths.items():
            target = folder.joinpath(name, *parts)
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(files[path])
            except OSError as error:
                shutil.rmtree(folder, ignore_errors=True)
                raise ShoalError(f"cannot store {quote(path)}: {error.strerror}") from error
        return folder / name


def _parts(text: str) -> tuple[str, ...]:
    path = PurePosixPath(text)
    if path.is_absolute() or not 0 < len(path.parts) <= 32 or ".." in path.parts or "\0" in text:
        raise ShoalError(f"{quote(text)} is not a path inside the model's folder")
    return path.parts
