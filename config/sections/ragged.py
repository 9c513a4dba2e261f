"""The `batch_input` and `batch_output` sections, which describe a batch of ragged tensors."""

from collections.abc import Sequence

from shoal.config.datatypes import BY_CONFIG_NAME
from shoal.config.model import Config, TensorSpec
from shoal.config.scheduling import BatchInput, BatchOutput
from shoal.config.sections.sequences import supplied_names
from shoal.config.sections.signature import find_tensor
from shoal.errors import ConfigError, FieldPath

_INPUT_KINDS = (
    "BATCH_ELEMENT_COUNT",
    "BATCH_ACCUMULATED_ELEMENT_COUNT",
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO",
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE",
    "BATCH_ITEM_SHAPE",
    "BATCH_ITEM_SHAPE_FLATTEN",
)
_KINDS = {"batch_input": _INPUT_KINDS, "batch_output": ("BATCH_SCATTER_WITH_INPUT_SHAPE",)}


def check_written_ragged(config: Config) -> None:
    """Raise `ConfigError` for a fault that no auto-completion could fix."""
    for section, kinds in _KINDS.items():
        targets = set()
        for index, block in enumerate(config[section]):
            path = (section, index)
            if block["kind"] not in kinds:
                message = f"this {section} has the unknown kind {block['kind']!r}"
                raise ConfigError(message, (*path, "kind"), f"use one of {', '.join(kinds)}")
            if (count := len(block["source_input"])) != 1:
                message = f"this {section} has {count} source inputs"
                raise ConfigError(message, (*path, "source_input"), "name exactly one")
            if section == "batch_input" and block["data_type"] not in ("TYPE_INT32", "TYPE_FP32"):
                message = "this batch_input has no data_type that can hold a count"
                raise ConfigError(message, (*path, "data_type"), "use TYPE_INT32 or TYPE_FP32")
            for position, name in enumerate(block["target_name"]):
                if name in targets:
                    message = f"{name!r} is the target of {section} twice"
                    raise ConfigError(message, (*path, "target_name", position), "name it once")
                targets.add(name)


def batch_inputs(config: Config, inputs: Sequence[TensorSpec]) -> tuple[BatchInput, ...]:
    taken = {*(tensor.name for tensor in inputs), *supplied_names(config)}
    built = []
    for index, block in enumerate(config["batch_input"]):
        path = ("batch_input", index)
        source, datatype = _source(block, inputs, path), BY_CONFIG_NAME[block["data_type"]].name
        for position, name in enumerate(block["target_name"]):
            if name in taken:
                message = f"{name!r} is a batch_input, and another input of the model too"
                hint = "the server makes a batch_input, so declare it nowhere else"
                raise ConfigError(message, (*path, "target_name", position), hint)
            built.append(BatchInput(name, block["kind"], datatype, source))
    return tuple(built)


def batch_outputs(
    config: Config, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[BatchOutput, ...]:
    built = []
    for index, block in enumerate(config["batch_output"]):
        path = ("batch_output", index)
        source = _source(block, inputs, path)
        for position, name in enumerate(block["target_name"]):
            find_tensor(outputs, "output", name, (*path, "target_name", position))
            built.append(BatchOutput(name, source))
    return tuple(built)


def _source(block: Config, inputs: Sequence[TensorSpec], path: FieldPath) -> str:
    return find_tensor(inputs, "input", block["source_input"][0], (*path, "source_input", 0)).name
