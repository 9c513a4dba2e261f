"""Reads the repository on a thread, so that a slow disk never holds up a request."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from shoal.config.errors import ShoalError
from shoal.config.logs import quote
from shoal.config.model import ModelSource, Override
from shoal.config.overrides import vetted
from shoal.config.settings import Settings
from shoal.scheduler.core.events import Scan, Scanned

logger = logging.getLogger(__name__)


class Scanner:
    def __init__(self, settings: Settings, uploads: Path, post: Callable[[Scanned], None]) -> None:
        self._settings = settings
        self._uploads = uploads
        self._post = post

    def start(self, scan: Scan) -> None:
        threading.Thread(target=lambda: self._post(self._run(scan)), daemon=True).start()

    def remove_upload(self, directory: str) -> None:
        folder = Path(directory).parent
        threading.Thread(target=shutil.rmtree, args=(folder, True), daemon=True).start()

    def _run(self, scan: Scan) -> Scanned:
        try:
            return self._scan(scan)
        except ShoalError as error:
            return Scanned(scan.ticket, error=error.message)
        except Exception as error:
            logger.exception("the repository scan failed")
            return Scanned(scan.ticket, error=f"the repository scan failed: {error}")

    def _scan(self, scan: Scan) -> Scanned:
        # Imported here: the protobuf schemas take a quarter of a second that Gunicorn can use.
        from shoal.config.repository import Repository

        settings = self._settings
        repository = Repository(
            settings.model_repository,
            settings.model_config_name,
            auto_complete=not settings.disable_auto_complete_config,
            backend_directory=settings.backend_directory,
        )
        listing = tuple(repository.names())
        overrides, directory = scan.overrides, ""
        if scan.files:
            (name,) = scan.names
            directory = str(self._store(name, scan.files))
            overrides = overrides | {name: Override(overrides[name].config_json, directory)}
        names = list(listing if scan.everything else scan.names)
        untrusted = {} if settings.allow_model_upload else overrides
        models = []
        for name in names:  # Grows by the steps of each ensemble.
            model = repository.read(name, overrides.get(name))
            for used in model.uses if isinstance(model, ModelSource) else ():
                if used not in names and (used in listing or used in overrides):
                    names.append(used)
            if isinstance(model, ModelSource) and name in untrusted:
                model = vetted(model, repository.read)
            models.append(model)
        return Scanned(scan.ticket, listing, tuple(models), directory)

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
