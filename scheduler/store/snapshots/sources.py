"""Builds a model's `ModelSource`, twice for each release.

The first is read in the repository. It says which files to list, and becomes the draft. The second
is read in the release's working folder, and is the one that workers run.
"""

import os
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from shoal.config.model import (
    BrokenModel,
    FolderAbove,
    ModelSource,
    Override,
    PinnedFile,
    ReleaseFiles,
)
from shoal.config.repository.model_files import model_filenames
from shoal.config.repository.overrides import restrict_override
from shoal.config.repository.runtimes import environment_path
from shoal.config.sections.platforms import PYTHON_RUNTIME, runs_python
from shoal.config.server.settings import Settings
from shoal.scheduler.store.files.listing import ListingScope, ModelListing, Stamp
from shoal.scheduler.store.files.manifest import Manifest, hash_of
from shoal.scheduler.store.snapshots.mentions import find_mentions
from shoal.scheduler.store.working_folders.builder import BuiltFolder, shown_path
from shoal.scheduler.store.working_folders.siblings import Ancestor

_MIB: Final = 1 << 20


def read_in_repository(
    name: str, directory: Path, override: Override | None, settings: Settings
) -> ModelSource | BrokenModel:
    """Read a model's configuration in the repository, applying a load request's override."""

    def read(config_json: str) -> ModelSource | BrokenModel:
        backends = settings.backend_directory
        return _read(name, directory, settings.model_config_name, config_json, backends, settings)

    model = read(override.config_json if override else "")
    if isinstance(model, ModelSource) and override and not settings.allow_model_upload:
        return restrict_override(model, lambda name: read(""))
    return model


def scope_of(source: ModelSource, override: Override | None, settings: Settings) -> ListingScope:
    """Which files belong to the release of a `source` that was read in the repository."""
    config = source.config
    backend_file = source.backend_file
    if settings.backend_directory and not backend_file:
        backend_file = os.path.join(settings.backend_directory, config["backend"], PYTHON_RUNTIME)
    return ListingScope(
        directory=source.directory,
        versions=tuple(source.fingerprints),
        config_name=settings.model_config_name,
        overridden=bool(override and override.config_json),
        model_files=tuple(model_filenames(config)) if source.instances else (),
        label_files=tuple(filter(None, (one["label_filename"] for one in config["output"]))),
        environment=str(environment_path(config, Path(source.directory)) or ""),
        backend_file=backend_file,
        uses_backend_file=bool(source.backend_file),
    )


def as_draft(source: ModelSource, listing: ModelListing) -> ModelSource:
    """Mark a source as a draft. Two drafts are equal only if no file changed between them."""
    return replace(
        source,
        draft=True,
        fingerprints={key: hash_of(one, listing.stamp) for key, one in source.fingerprints.items()},
        mentions=find_mentions(source.config, listing),
    )


def read_in_working_folder(
    manifest: Manifest, built: BuiltFolder, settings: Settings
) -> ModelSource | BrokenModel:
    """Read the source that workers run, whose paths lead into the working folder."""
    name = manifest.model
    directory = Path(built.place_of(manifest.repository), name)
    backends = manifest.backend_directory and built.place_of(manifest.backend_directory)
    source = _read(name, directory, manifest.config_name, manifest.config_json, backends, settings)
    if isinstance(source, BrokenModel):
        return source
    if source.fingerprints.keys() != manifest.contents.keys():
        return BrokenModel(name, f"{name}: its version folders changed while they were copied")

    environment, pins = manifest.environment, manifest.pins()
    archive = manifest.files.get(manifest.links.get(environment, environment))
    if manifest.environment_is_copied:
        environment = built.place_of(environment)
    files = ReleaseFiles(
        release=manifest.release,
        pinned=tuple(_pinned_file(path, pins[path]) for path in sorted(pins)),
        shared=tuple(sorted(map(os.fsencode, built.shared))),
        above=tuple(map(_folder_above, built.ancestors)),
        environment=environment,
        # A pinned archive may change, and must then not be unpacked under its old digest.
        environment_digest=archive.digest if archive and not archive.pinned else "",
    )
    return replace(
        source,
        fingerprints={
            version: hash_of(of_config, manifest.contents[version])
            for version, of_config in source.fingerprints.items()
        },
        environment=environment if runs_python(source.config) else "",
        files=files,
        mentions=manifest.mentions,
        warnings=(*source.warnings, _pin_warning(manifest)) if pins else source.warnings,
    )


def valid_utf8(text: str) -> str:
    """Replace the bytes of file names that are not UTF-8, which a message cannot carry."""
    return os.fsencode(text).decode(errors="replace")


def _folder_above(ancestor: Ancestor) -> FolderAbove:
    own = tuple(sorted(map(os.fsencode, ancestor.own)))
    return FolderAbove(os.fsencode(ancestor.path.rstrip("/")), os.fsencode(ancestor.original), own)


def _pinned_file(path: str, stamp: Stamp) -> PinnedFile:
    text = valid_utf8(path)
    return PinnedFile(text, tuple(stamp), b"" if text == path else os.fsencode(path))


def _pin_warning(manifest: Manifest) -> str:
    sizes = {path: stamp.size_bytes for path, stamp in manifest.pins().items()}
    largest = shown_path(max(sorted(sizes), key=sizes.__getitem__), manifest)
    others = f" and {len(sizes) - 1} more" if len(sizes) > 1 else ""
    return valid_utf8(
        f"{manifest.model}: the release store has no room for {largest}{others} "
        f"({sum(sizes.values()) / _MIB:,.0f} MiB), so the model reads from the repository, and "
        "stops answering if those files change; free some disk space, or raise --release-budget"
    )


def _read(
    name: str,
    directory: Path,
    config_name: str,
    config_json: str,
    backend_directory: str,
    settings: Settings,
) -> ModelSource | BrokenModel:
    # Imported here, because the protobuf schemas take a quarter of a second to load, and Gunicorn
    # should be started before that.
    from shoal.config.repository.source import read_source

    return read_source(
        name,
        directory,
        shown_as=Path(name),
        config_name=config_name,
        config_json=config_json,
        auto_complete=not settings.disable_auto_complete_config,
        backend_directory=backend_directory,
    )
