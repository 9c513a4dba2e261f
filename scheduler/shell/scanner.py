"""Reads the repository on a thread, so that a slow disk never holds up a request."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from shoal.config.errors import ShoalError
from shoal.config.logs import quote
from shoal.config.model import BrokenModel, ModelSource, Override
from shoal.config.runtimes import engine_sources
from shoal.config.settings import Settings
from shoal.scheduler.core.events import Scan, Scanned

logger = logging.getLogger(__name__)

_Model = ModelSource | BrokenModel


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
        models = []
        for name in names:  # Grows by the steps of each ensemble.
            models.append(model := repository.read(name, overrides.get(name)))
            for used in model.uses if isinstance(model, ModelSource) else ():
                if used not in names and (used in listing or used in overrides):
                    names.append(used)
        vetted = tuple(
            self._vet(one, repository.read) if one.name in overrides else one for one in models
        )
        return Scanned(scan.ticket, listing, vetted, directory)

    def _vet(self, model: _Model, read_from_disk: Callable[[str], _Model]) -> _Model:
        """A config that came over the network must not name code to run, unless uploads may."""
        if isinstance(model, BrokenModel) or self._settings.allow_model_upload:
            return model
        if model.config.get("model_operations", {}).get("op_library_filename"):
            reason = "an override that names an op library needs --allow-model-upload=true"
            return BrokenModel(model.name, reason)
        if model.environment:
            own = read_from_disk(model.name)
            if isinstance(own, BrokenModel) or own.environment != model.environment:
                reason = (
                    "an override that changes EXECUTION_ENV_PATH needs --allow-model-upload=true"
                )
                return BrokenModel(model.name, reason)
        if sources := engine_sources(model.config):
            own = read_from_disk(model.name)
            kept = {} if isinstance(own, BrokenModel) else engine_sources(own.config)
            if changed := [key for key, text in sources.items() if kept.get(key) != text]:
                reason = f"an override that changes {changed[0]} needs --allow-model-upload=true"
                return BrokenModel(model.name, reason)
        return model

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
