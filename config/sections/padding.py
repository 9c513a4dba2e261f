"""Reads and checks the `shoal.*` parameters for length buckets, and builds a `Padding`."""

import math
import re

import msgspec

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ANY_SIZE, Config, ModelSpec, TensorSpec
from shoal.config.scheduling import Padding
from shoal.config.sections.parameters import (
    LENGTH_BUCKETS,
    PAD_AXIS,
    PAD_INPUTS,
    TRIM_OUTPUTS,
    parameter_field,
    read_parameter,
    switch,
)
from shoal.config.sections.signature import find_tensor
from shoal.errors import ConfigError

# The least magnitude that each type rounds to infinity.
_OVERFLOWS = {
    "FP16": 2.0**16 - 2.0**4,
    "BF16": 2.0**128 - 2.0**119,
    "FP32": 2.0**128 - 2.0**103,
    "FP64": math.inf,
}


def written_padding(config: Config) -> Padding | None:
    """What the parameters say, with each pad value still as text. Raises `ConfigError`."""
    if (values := read_parameter(config, PAD_INPUTS, _pad_values)) is None:
        for key in (PAD_AXIS, TRIM_OUTPUTS, LENGTH_BUCKETS):
            if key in config["parameters"]:
                hint = 'add it, with a value such as "input_ids=0,attention_mask=0"'
                raise ConfigError(f"{key} needs {PAD_INPUTS}", ("parameters", key), hint)
        return None
    trimmed = read_parameter(config, TRIM_OUTPUTS, _trimmed) or {}
    return Padding(
        axis=read_parameter(config, PAD_AXIS, _axis) or 1,
        values={**values},
        trimmed={output: source or next(iter(values)) for output, source in trimmed.items()},
        bounds=read_parameter(config, LENGTH_BUCKETS, _bounds) or (),
    )


def padding(config: Config, spec: ModelSpec) -> Padding | None:
    """The padding of a complete config, given the rest of its `spec`. Raises `ConfigError`."""
    if (written := written_padding(config)) is None:
        return None
    _check_model(config, spec)
    field = parameter_field(PAD_INPUTS)
    inputs = {name: find_tensor(spec.inputs, "input", name, field) for name in written.values}
    for tensor in inputs.values():
        _check_tensor(tensor, written.axis, PAD_INPUTS)
    if (first := next(iter(inputs.values()))).optional:
        message = f"the first padded input, {first.name!r}, is optional"
        raise ConfigError(message, field, "start with one that every request has")

    field = parameter_field(TRIM_OUTPUTS)
    for name, source in written.trimmed.items():
        _check_tensor(find_tensor(spec.outputs, "output", name, field), written.axis, TRIM_OUTPUTS)
        if source not in inputs or inputs[source].optional:
            fault = "is optional" if source in inputs else "is not a padded input"
            usable = ", ".join(repr(each.name) for each in inputs.values() if not each.optional)
            message = f"{name!r} is trimmed to the length of {source!r}, which {fault}"
            raise ConfigError(message, field, f"use one of {usable}")
    values = {name: _value(inputs[name], str(text)) for name, text in written.values.items()}
    return msgspec.structs.replace(written, values=values)


def _check_model(config: Config, spec: ModelSpec) -> None:
    remove = "remove the parameters for padding"
    for unfit, subject, hint in (
        (spec.steps, "an ensemble", "put the parameters for padding on its steps"),
        ("sequence_batching" in config, "a model with sequence_batching", remove),
        (spec.decoupled, "a decoupled model", remove),
        (
            spec.batch_inputs or spec.batch_outputs,
            "a model with batch_input or batch_output",
            remove,
        ),
        (not spec.max_batch_size, "a model without a batch dimension", "set max_batch_size"),
        (not spec.batching, "a model without dynamic batching", "add dynamic_batching { }"),
    ):
        if unfit:
            raise ConfigError(f"{subject} cannot pad its inputs", ("parameters", PAD_INPUTS), hint)


def _check_tensor(tensor: TensorSpec, axis: int, key: str) -> None:
    field = parameter_field(key)
    if tensor.reshape is not None or tensor.ragged:
        setting = "allow_ragged_batch" if tensor.ragged else "reshape"
        message = f"{key} names {tensor.name!r}, which has {setting!r}"
        raise ConfigError(message, field, f"remove {setting!r} from it")
    if tensor.dims[axis - 1 : axis] != (ANY_SIZE,):
        shape = [ANY_SIZE, *tensor.dims]
        message = f"{tensor.name!r} has the shape {shape}, which does not vary on axis {axis}"
        hint = f"make that size -1, set {PAD_AXIS} (the batch is axis 0), or take it out of {key}"
        raise ConfigError(message, field, hint)


def _value(tensor: TensorSpec, text: str) -> bool | int | float | str:
    """Convert the text of a pad value to the datatype of its input."""
    datatype = DATATYPES[tensor.datatype]
    try:
        if datatype.name == BYTES:
            return text
        if datatype.name == "BOOL":
            return switch(text)
        if datatype.name in _OVERFLOWS:
            return _real(text, _OVERFLOWS[datatype.name])
        return _whole(text, 8 * datatype.size_bytes, signed=datatype.name.startswith("INT"))
    except ValueError as hint:
        message = f"{tensor.name!r} is {datatype.config_name}, so it cannot be padded with {text!r}"
        raise ConfigError(message, parameter_field(PAD_INPUTS), str(hint)) from None


def _real(text: str, overflow: float) -> float:
    if re.fullmatch(r"[+-]?inf(inity)?", text, re.IGNORECASE):
        return float(text)
    if not re.fullmatch(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        raise ValueError("use a number, such as 0, -1e4 or -inf")
    if abs(float(text)) >= overflow:
        raise ValueError("use a number that the type can hold, or inf or -inf")
    return float(text)


def _whole(text: str, bits: int, *, signed: bool) -> int:
    least = -(2 ** (bits - 1)) if signed else 0
    most = least + 2**bits - 1
    if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not least <= int(text) <= most:
        raise ValueError(f"use a whole number from {least} to {most}")
    return int(text)


def _pad_values(text: str) -> dict[str, str]:
    hint = 'give each input and its pad value, such as "input_ids=0,attention_mask=0"'
    return _by_name(text, r"([^=]+)=(.*)", hint)


def _trimmed(text: str) -> dict[str, str]:
    hint = 'list the outputs, each as OUTPUT or OUTPUT=INPUT, such as "hidden,scores=input_ids"'
    return _by_name(text, r"([^=]+)(?:=(.+))?", hint) if text else {}


def _by_name(text: str, pattern: str, hint: str) -> dict[str, str]:
    values = {}
    for item in text.split(","):
        if not (match := re.fullmatch(pattern, item.strip())):
            raise ValueError(hint)
        name, value = (part.strip() for part in match.groups(""))
        if name in values:
            raise ValueError(f"name {name!r} only once")
        values[name] = value
    return values


def _axis(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise ValueError('axis 0 is the batch, so give a later one, such as "1"')
    return int(text)


def _bounds(text: str) -> tuple[int, ...]:
    items = [item.strip() for item in text.split(",")] if text else []
    if not all(re.fullmatch(r"[0-9]{1,18}", item) and int(item) for item in items):
        raise ValueError('give the longest length in each bucket, such as "16,32,64"')
    return tuple(sorted(set(map(int, items))))
