"""Checks the files of raw tensor data that warm-ups and initial states name."""

import math
from pathlib import Path

from msgspec import Struct

from shoal.config.datatypes import DATATYPES
from shoal.config.files import confined_path
from shoal.config.model import Config, Shape
from shoal.config.sections.states import states
from shoal.config.sections.warmup import warmup_inputs
from shoal.errors import ConfigError, FieldPath

_LENGTH_BYTES = 4  # The smallest BYTES element is just its length prefix.


class _DataFileUse(Struct, frozen=True):
    """The folder that holds one kind of data file, and the words for it in messages."""

    folder: str
    noun: str
    tensor: str


_WARMUP = _DataFileUse("warmup", "warm-up", "input")
_STATE = _DataFileUse("initial_state", "state", "state")


def check_data_files(directory: Path, config: Config) -> None:
    """Raise `ConfigError` if a data file is missing, or too short for its tensor."""
    for path, data in warmup_inputs(config):
        if data.data_file:
            field = (*path, "input_data_file")
            _check(directory, _WARMUP, data.data_file, field, data.datatype, data.dims)
    for path, state in states(config):
        if state.data_file:
            field = (*path, "initial_state", 0, "data_file")
            _check(directory, _STATE, state.data_file, field, state.datatype, state.initial_dims)


def _check(
    directory: Path, use: _DataFileUse, name: str, field: FieldPath, datatype: str, dims: Shape
) -> None:
    file, shown = confined_path(directory, use.folder, name, field), f"{use.folder}/{name}"
    if not file.is_file():
        raise ConfigError(f"{use.noun} file missing: {shown}", field, "add it, or use zero_data")
    size_bytes = file.stat().st_size
    needed_bytes = math.prod(dims) * (DATATYPES[datatype].size_bytes or _LENGTH_BYTES)
    if size_bytes < needed_bytes:
        message = f"{shown} has {size_bytes} bytes, and its {use.tensor} needs {needed_bytes}"
        raise ConfigError(message, field, "write the raw elements of one row to it")
