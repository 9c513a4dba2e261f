"""The names of a model's `shoal.*` parameters, and the function that reads any parameter."""

import re
from collections.abc import Callable
from typing import TypeVar

from shoal.config.model import Config
from shoal.errors import ConfigError, FieldPath

T = TypeVar("T")

SPLIT_OVERSIZED = "shoal.split_oversized"
PAD_INPUTS = "shoal.pad_inputs"
PAD_AXIS = "shoal.pad_axis"
TRIM_OUTPUTS = "shoal.trim_outputs"
LENGTH_BUCKETS = "shoal.length_buckets"
MAX_CONCURRENT_BATCHES = "shoal.max_concurrent_batches"
# These go into the `ModelSpec` or are read by a backend, so a change to one needs new workers.
# Every other `shoal.*` parameter must be known to `model_options`, or it is refused.
SPEC_PARAMETERS = (
    SPLIT_OVERSIZED,
    PAD_INPUTS,
    PAD_AXIS,
    TRIM_OUTPUTS,
    LENGTH_BUCKETS,
    MAX_CONCURRENT_BATCHES,
    "shoal.training_mode",
    "shoal.fp64_as_fp32",
)
MIG = "shoal.mig"
MIG_EXCLUSIVE = "shoal.mig_exclusive"
# These go into the model's placement requests. A change to one restarts only the workers that move.
PLACEMENT_PARAMETERS = (MIG, MIG_EXCLUSIVE)

_MOST_CONCURRENT_BATCHES = 1024  # This equals the limit on one instance's streams.

# The spellings of true and false, in a model's parameters and in the server's flags.
SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def parameter_field(key: str) -> FieldPath:
    return ("parameters", key, "string_value")


def read_parameter(config: Config, key: str, parse: Callable[[str], T]) -> T | None:
    """The parsed value of a parameter, or None if it is not set.

    `parse` raises `ValueError` for a bad value, and its message becomes the `ConfigError`'s hint.
    """
    if key not in config["parameters"]:
        return None
    text = config["parameters"][key].get("string_value", "")
    try:
        return parse(text.strip())
    except ValueError as hint:
        raise ConfigError(f"{key} cannot be {text!r}", parameter_field(key), str(hint)) from None


def switch(text: str) -> bool:
    """The parser of a parameter that is true or false."""
    if text.lower() not in SWITCHES:
        raise ValueError('use "true" or "false"')
    return SWITCHES[text.lower()]


def max_concurrent_batches(config: Config) -> int | None:
    return read_parameter(config, MAX_CONCURRENT_BATCHES, _batch_count)


def _batch_count(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= _MOST_CONCURRENT_BATCHES):
        raise ValueError(f"give a whole number from 1 to {_MOST_CONCURRENT_BATCHES}")
    return int(text)
