"""Finds a model's file, and tells its format from what it holds."""

import zipfile
from enum import Enum, auto
from pathlib import Path
from typing import Final

from msgspec import Struct

from shoal.config.model import Config
from shoal.config.sections.platforms import PYTHON_RUNTIME
from shoal.errors import Code, ConfigError, ShoalError
from shoal.workers.backends.interface import Context

# The name of the entry that holds an exported program's graph ends in one of these: the first since
# PyTorch 2.8, and the second before that.
GRAPH_SUFFIXES: Final = ("/models/model.json", "_exported_program.json")


class TorchFormat(Enum):
    """TorchScript, a torch.export archive, an AOTInductor archive, or a module in model.py."""

    SCRIPT = auto()
    EXPORTED = auto()
    AOTI = auto()
    SOURCE = auto()


class ModelFile(Struct, frozen=True):
    path: Path
    relative_path: str  # The path within the model's folder, for messages.
    format: TorchFormat


def find_file(context: Context, config: Config) -> ModelFile:
    relative_path = f"{context.version}/{config['default_model_filename'] or 'model.pt'}"
    path = context.directory / relative_path
    if not path.is_file():
        raise ShoalError(f"the model's folder has no file {relative_path}", Code.NOT_FOUND)
    if path.suffix != ".py":
        return ModelFile(path, relative_path, _format_of(path, relative_path))
    if config["runtime"] != PYTHON_RUNTIME:
        hint = f'add runtime: "{PYTHON_RUNTIME}" for a torch.nn.Module, or use backend: "python"'
        raise ConfigError(f"{relative_path} is Python code", ("default_model_filename",), hint)
    return ModelFile(path, relative_path, TorchFormat.SOURCE)


def _format_of(path: Path, relative_path: str) -> TorchFormat:
    try:
        with zipfile.ZipFile(path) as archive:
            # Each entry is within one folder, named after the file as it was first saved.
            entries = [f"/{name}" for name in archive.namelist()]
    except zipfile.BadZipFile:
        entries = []
    if any("/data/aotinductor/" in entry for entry in entries):
        return TorchFormat.AOTI
    if any(entry.endswith(GRAPH_SUFFIXES) for entry in entries):
        return TorchFormat.EXPORTED
    if any(entry.endswith("/constants.pkl") for entry in entries):
        return TorchFormat.SCRIPT
    if any(entry.endswith("/data.pkl") for entry in entries):
        raise ShoalError(
            f"{relative_path} was written by torch.save, so it holds none of the model's code; "
            "write it with torch.export.save or torch.jit.save, or put the torch.nn.Module in "
            f'model.py beside its state_dict and add runtime: "{PYTHON_RUNTIME}"'
        )
    raise ShoalError(f"{relative_path} is not a TorchScript, torch.export or AOTInductor archive")
