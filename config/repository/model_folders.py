"""Tells a repository's models from the other folders that end up beside them.

A folder is skipped only if nothing in it suggests a model. A folder with a mistake, such as a
misspelt configuration or a model file with no version folder, counts as a model, so that its load
fails and names the mistake. An unreadable folder counts as a model for the same reason.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final

# Made by file systems, storage appliances, archivers and Python.
_SYSTEM_FOLDERS: Final = frozenset(
    (
        *("lost+found", "System Volume Information", "$RECYCLE.BIN", "__MACOSX", "__pycache__"),
        *("@eaDir", "@Recycle", "@Recently-Snapshot", "#recycle", "#snapshot", "~snapshot"),
    )
)
_CONFIG: Final = re.compile(r".*\.pbtxt.*|config\.(pb|proto).*", re.IGNORECASE)
_MODEL_FILE: Final = re.compile(
    r"model\.(py|pt|pt2|xml|json|savedmodel|graphdef)|.*\.(onnx|plan)", re.IGNORECASE
)
# Files that suggest a model in a version's folder. This includes files with a wrong name, and
# formats that need a configuration or a conversion.
_IN_A_VERSION: Final = re.compile(
    r"model(\..*)?|(xgboost|checkpoint)\.(json|ubj|model|tl)|saved_model\.pb"
    r"|.*\.(py|onnx|plan|engine|trt|pt|pt2|pth|savedmodel|graphdef|safetensors|gguf|tflite|keras)",
    re.IGNORECASE,
)
_VERSION: Final = re.compile(r"(v|version)?[-_ ]?[0-9]+(\.[0-9]+)*", re.IGNORECASE)
_MAX_ENTRIES: Final = 10_000  # The most entries that are looked at in one folder.


def skipped_folders(folders: Sequence[Path]) -> dict[Path, str]:
    """The folders of one repository that are not models, each with the reason."""
    reasons = {folder: reason for folder in folders if (reason := why_not_a_model(folder))}
    if len(reasons) < len(folders):
        return reasons
    # No folder is a model. If there are models one level down, the repository's path is wrong.
    # Their parents are then not skipped, so that they fail to load and the mistake is seen.
    return {folder: reason for folder, reason in reasons.items() if not _holds_models(folder)}


def why_not_a_model(folder: Path) -> str | None:
    if folder.name in _SYSTEM_FOLDERS:
        return "it is a system folder, and not a model"
    if os.path.lexists(folder / "config.pbtxt"):
        return None
    try:
        if any(_suggests_a_model(folder, name) for name in _names_in(folder)):
            return None
    except OSError:
        return None
    return "it has no config.pbtxt and no version folder with a model file, so it is not a model"


def _suggests_a_model(folder: Path, name: str) -> bool:
    if _VERSION.fullmatch(name):
        return _could_be_a_version(folder / name)
    if name == "configs":
        with suppress(NotADirectoryError, FileNotFoundError):
            return any(map(_CONFIG.fullmatch, _names_in(folder / name)))
    return bool(_CONFIG.fullmatch(name) or _MODEL_FILE.fullmatch(name))


def _could_be_a_version(path: Path) -> bool:
    """Whether a numbered entry looks like a version, since logs and results are numbered too."""
    if not path.is_dir():
        return path.is_symlink()  # A link that dangles, or that leads to a model's file.
    names = [name for name in _names_in(path) if not name.startswith(".")]
    if not names:
        return path.name == "1"  # The model's file is still to come.
    return any(_IN_A_VERSION.fullmatch(name) or _CONFIG.fullmatch(name) for name in names)


def _holds_models(folder: Path) -> bool:
    if folder.name in _SYSTEM_FOLDERS:
        return False
    with suppress(OSError):
        inner = (folder / name for name in _names_in(folder) if not name.startswith("."))
        return any(path.is_dir() and why_not_a_model(path) is None for path in inner)
    return False


def _names_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.name for entry in islice(entries, _MAX_ENTRIES)]
