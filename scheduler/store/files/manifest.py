"""The manifest: the record of one release, from which its working folder is built.

Manifests are stored as JSON. So a change to these structs' fields, or to how a release's id is
computed, is a change to the store's format.
"""

import hashlib
import json
import os
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from shoal.scheduler.store.files.listing import CONFIG, SHARED, Stamp, View


class StoredFile(Struct, frozen=True, omit_defaults=True, gc=False):
    """One file of a release. Its `digest`, a SHA-256, names the object that has its content."""

    digest: str
    size_bytes: int
    mtime_ns: int
    executable: bool = False
    # Set for a large or pinned file. While the original has this stamp, it need not be read again.
    stamp: Stamp | None = None
    pinned: bool = False  # There was no room for it, so it has no object.


class Manifest(Struct, frozen=True, kw_only=True):
    """Everything that is needed to run a release without the repository.

    Paths are the absolute ones that the files had. `listing.FileTree` explains `folders`, `files`,
    `links` and `exits`.
    """

    model: str
    release: str
    repository: str  # The path as --model-repository gave it.
    real_repository: str  # The same path, with its links resolved.
    config_name: str  # Empty unless a file in `configs` is in use.
    config_json: str  # The configuration, if a load request gave one in place of a file.
    backend_directory: str  # Empty unless the backend's code is there.
    environment: str
    environment_is_copied: bool
    needs_siblings: bool  # Whether the model might use a path that leaves its folder.
    contents: dict[int, str]  # For each served version, a hash of the files that its workers need.
    mentions: tuple[str, ...] | None  # See `ModelSource.mentions`.
    folders: list[str]
    files: dict[str, StoredFile]
    links: dict[str, str]
    exits: dict[str, str]

    def pins(self) -> dict[str, Stamp]:
        """The pinned files, each with the stamp that it must keep."""
        return {path: one.stamp for path, one in self.files.items() if one.pinned and one.stamp}

    def may_write(self) -> bool:
        """Whether the model has code of its own. Built-in backends never write to its files."""
        names = map(os.path.basename, [*self.files, *self.links])
        return self.needs_siblings and any(".py" in name or ".so" in name for name in names)

    def encode(self) -> bytes:
        # msgspec's own JSON cannot hold a file's name that is not UTF-8.
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Manifest":
        """Raises `ValueError` if the content is damaged."""
        try:
            return msgspec.convert(json.loads(content), cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None


def name_release(
    views: Mapping[str, View], files: Mapping[str, StoredFile], config_json: str
) -> tuple[str, dict[int, str]]:
    """Compute the release's id from its content, and the hashes for `Manifest.contents`."""
    hashes = {key: _hash_view(view, files) for key, view in views.items() if key != CONFIG}
    config = [files[path].digest for path in views[CONFIG].values() if path in files]
    release = hash_of(sorted(hashes.items()), config, config_json)[:12]
    # The pins go into every version's hash. Each worker watches all pinned files, so each must be
    # replaced when one of them gets a new stamp.
    pins = sorted((path, one.stamp) for path, one in files.items() if one.pinned)
    shared = hashes.pop(SHARED)
    return release, {int(key): hash_of(shared, own, pins) for key, own in hashes.items()}


def hash_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _hash_view(view: View, files: Mapping[str, StoredFile]) -> str:
    digest = hashlib.sha256()
    for name in sorted(view):
        file = files.get(view[name])
        entry = [name, file.digest, file.executable] if file else [name, view[name]]
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()
