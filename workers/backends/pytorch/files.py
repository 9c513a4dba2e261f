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

# Of the entry that holds an exported program's graph: since PyTorch 2.8, and before.
GRAPH_SUFFIXES: Final = ("/models/model.json", "_exported_program.json")


class Format(Enum):
    SCRIPT = auto()
    EXPORTED = auto()
    AOTI = auto()
    SOURCE = auto()


class ModelFile(Struct, frozen=True):
    path: Path
    shown: str  # For messages: its path within the model's folder.
    format: Format


def find_file(context: Context, config: Config) -> ModelFile:
    shown = f"{context.version}/{config['default_model_filename'] or 'model.pt'}"
    path = context.directory / shown
    if not path.is_file():
        raise ShoalError(f"the model's folder has no file {shown}", Code.NOT_FOUND)
    if path.suffix != ".py":
        return ModelFile(path, shown, _format_of(path, shown))
    if config["runtime"] != PYTHON_RUNTIME:
        hint = f'add runtime: "{PYTHON_RUNTIME}" for a torch.nn.Module, or use backend: "python"'
        raise ConfigError(f"{shown} is Python code", ("default_model_filename",), hint)
    return ModelFile(path, shown, Format.SOURCE)


def _format_of(path: Path, shown: str) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            # Each entry is within one folder, named after the file as it was first saved.
            entries = [f"/{name}" for name in archive.namelist()]
    except zipfile.BadZipFile:
        entries = []
    if any("/data/aotinductor/" in entry for entry in entries):
        return Format.AOTI
    if any(entry.endswith(GRAPH_SUFFIXES) for entry in entries):
        return Format.EXPORTED
    if any(entry.endswith("/constants.pkl") for entry in entries):
        return Format.SCRIPT
    if any(entry.endswith("/data.pkl") for entry in entries):
        raise ShoalError(
            f"{shown} was written by torch.save, so it holds none of the model's code; write it "
            "with torch.export.save or torch.jit.save, or put the torch.nn.Module in model.py "
            f'beside its state_dict and add runtime: "{PYTHON_RUNTIME}"'
        )
    raise ShoalError(f"{shown} is not a TorchScript, torch.export or AOTInductor archive")
