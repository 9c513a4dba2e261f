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
    """Performs the core's `Scan` effect: lists the repository, and reads the models asked for.

    `deliver` is called on the scan's thread, with the result and the working folders of the models
    that have not changed. Those are leased from the store: see `store_runner.StoreRunner`.
    """

    def __init__(
        self,
        settings: Settings,
        store: ReleaseStore,
        uploads: Path,
        deliver: Callable[[Scanned, list[WorkingFolder]], None],
    ) -> None:
        self._settings = settings
        self._store = store
        self._uploads = uploads
        self._deliver = deliver
        self._skipped: set[Path] = set()  # The folders that the last scan skipped.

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
        self._deliver(result, leased)

    def _scan(self, scan: Scan, leased: list[WorkingFolder]) -> Scanned:
        # Imported here, because the protobuf schemas take a quarter of a second to load, and
        # Gunicorn should be started before that.
        from shoal.config.repository.scan import Repository

        # Copy out what models have written first, so that their next releases see it.
        if scan.everything or scan.names:
            self._store.write_back(at_once=True)
        repository = Repository(self._settings.model_repository)
        # An empty folder is normally skipped, but not for these names. A running model whose folder
        # was emptied must count as a failed load, so that it keeps serving. And a load request's
        # `config` can make a model of an empty folder.
        contents = repository.contents(known={*self._store.running_models(), *scan.overrides})
        self._log_skipped(contents.skipped)
        roots = contents.roots
        overrides, upload = scan.overrides, ""
        if scan.files:
            (name,) = scan.names
            upload = str(self._save_upload(name, scan.files))
            overrides = overrides | {name: Override(overrides[name].config_json, upload)}

        def read(name: str) -> ModelSource | BrokenModel:
            directory = repository.locate(name, overrides.get(name))
            if isinstance(directory, BrokenModel):
                return directory
            root = repository.as_written(directory.parent)
            found = self._store.scan(name, directory, root, overrides.get(name))
            if isinstance(found, WorkingFolder):
                leased.append(found)
                return found.source
            return found

        names = list(roots if scan.everything else scan.names)
        models = []
        for name in names:  # The list grows as ensembles name their steps.
            models.append(model := read(name))
            for used in model.uses if isinstance(model, ModelSource) else ():
                if used not in names and (used in roots or used in overrides):
                    names.append(used)
        self._store.finish_scan({*roots, *overrides})
        return Scanned(scan.ticket, tuple(roots), tuple(models), upload, roots=roots)

    def _log_skipped(self, skipped: dict[Path, str]) -> None:
        """Log the folders that are not models, unless the last scan already did."""
        new = [path for path in skipped if path not in self._skipped]
        self._skipped = set(skipped)
        for path in new:
            logger.info("skipping the folder %r: %s", str(path), skipped[path])

    def _save_upload(self, name: str, files: dict[str, bytes]) -> Path:
        """Write uploaded files into a new private folder, and nowhere else."""
        if _safe_parts(name) != (name,) or not name.isprintable():
            raise ShoalError(f"{quote(name)} cannot be the name of a model")
        paths = {path: _safe_parts(path) for path in files}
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


def _safe_parts(text: str) -> tuple[str, ...]:
    """Split an uploaded file's path. Raises `ShoalError` if it could leave the model's folder."""
    path = PurePosixPath(text)
    if path.is_absolute() or not 0 < len(path.parts) <= 32 or ".." in path.parts or "\0" in text:
        raise ShoalError(f"{quote(text)} is not a path inside the model's folder")
    return path.parts
