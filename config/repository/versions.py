"""Selects the version folders to serve, and says which changes affect every version."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from shoal.config.model import Config
from shoal.config.sections.model_options import without_live_part
from shoal.config.sections.platforms import needs_no_files
from shoal.errors import ConfigError

_VERSION = re.compile(r"0|[1-9][0-9]{0,18}")


def is_version(path: Path) -> bool:
    return bool(_VERSION.fullmatch(path.name)) and int(path.name) < 2**63 and path.is_dir()


def served_versions(directory: Path, config: Config, warnings: list[ConfigError]) -> list[int]:
    """The versions that the model's policy selects, ascending. Appends to `warnings`."""
    policy = config["version_policy"]
    present = sorted(int(path.name) for path in directory.iterdir() if is_version(path))
    if not present and needs_no_files(config):
        present = [1]  # The version's folder would be empty, and git keeps no empty folders.
    if not present:
        hint = "put the model's file in a folder named with a number and no leading zero, such as 1"
        raise ConfigError("the model has no version folder", hint=hint)

    served = present
    if "latest" in policy:
        served = present[max(len(present) - policy["latest"]["num_versions"], 0) :]
    elif "specific" in policy:
        wanted = policy["specific"]["versions"]
        served = sorted(set(wanted).intersection(present))
        for index, version in enumerate(wanted):
            if version not in present:
                path = ("version_policy", "specific", "versions", index)
                warnings.append(ConfigError(f"version {version} has no folder", path))
    if not served:
        hint = f"select at least one of the versions {', '.join(map(str, present))}"
        raise ConfigError("version_policy selects no version", ("version_policy",), hint)
    return served


def config_fingerprint(config: Config, labels: Mapping[str, Sequence[str]]) -> str:
    """A hash of the part of a configuration whose change calls for new workers.

    The release store adds the content of the model's files to it.
    """
    settings = msgspec.json.encode([without_live_part(config), labels], order="sorted")
    return hashlib.sha256(settings).hexdigest()


def is_shared_by_versions(path: Path) -> bool:
    """Whether every version may depend on this entry of the model's folder.

    The configuration is left out because `config_fingerprint` covers it. An editor's backups of it
    are left out too, and so are hidden folders, which is where a new version is put together.
    """
    is_config = path.name == "configs" or "config.pbtxt" in path.name
    return not (is_config or is_version(path) or (path.name.startswith(".") and path.is_dir()))
