"""Checks the `input` and `output` sections, and builds their `TensorSpec`s."""

from collections.abc import Mapping, Sequence

from shoal.config.datatypes import BY_CONFIG_NAME
from shoal.config.model import ANY_SIZE, Config, TensorSpec
from shoal.errors import ConfigError, FieldPath, did_you_mean


def check_written_tensors(config: Config) -> None:
    """Raise `ConfigError` for a fault that no auto-completion could fix."""
    for section in ("input", "output"):
        seen: dict[str, Config] = {}
        for index, tensor in enumerate(config[section]):
            path, name = (section, index), tensor["name"]
            if not name:
                raise ConfigError(f"this {section} has no name", path, 'add name: "..."')
            subject = f"{section} {name!r}"
            # Triton loads a tensor that is listed twice, so a mere repetition is let through.
            if seen.setdefault(name, tensor) != tensor:
                message = f"{subject} is declared twice, in different ways"
                raise ConfigError(message, (*path, "name"), "remove or rename one of them")
            _check_sizes(tensor["dims"], subject, (*path, "dims"))
            if "reshape" in tensor:
                _check_sizes(tensor["reshape"]["shape"], subject, (*path, "reshape", "shape"))
            if tensor["dims"]:
                _check_layout(tensor, subject, path)


def tensor_specs(
    config: Config, section: str, labels: Mapping[str, tuple[str, ...]]
) -> tuple[TensorSpec, ...]:
    """The tensors of one section of a complete config that passed `check_written_tensors`."""
    specs = {}
    for index, tensor in enumerate(config[section]):
        name = tensor["name"]
        _check_complete(tensor, config["max_batch_size"], f"{section} {name!r}", (section, index))
        specs[name] = TensorSpec(
            name=name,
            datatype=BY_CONFIG_NAME[tensor["data_type"]].name,
            dims=tuple(tensor["dims"]),
            reshape=tuple(tensor["reshape"]["shape"]) if "reshape" in tensor else None,
            optional=tensor.get("optional", False),
            ragged=tensor.get("allow_ragged_batch", False),
            labels=labels.get(name, ()),
            is_shape=tensor.get("is_shape_tensor", False),
        )
    return tuple(specs.values())


def find_tensor(
    tensors: Sequence[TensorSpec], section: str, name: str, path: FieldPath
) -> TensorSpec:
    """The input or output that the field at `path` names. Raises `ConfigError`."""
    for tensor in tensors:
        if tensor.name == name:
            return tensor
    hint = did_you_mean(name, (tensor.name for tensor in tensors))
    raise ConfigError(
        f"the model has no {section} {name!r}", path, hint or "declare it, or name another"
    )


def _check_sizes(sizes: Sequence[int], subject: str, path: FieldPath) -> None:
    for axis, size in enumerate(sizes):
        if not isinstance(size, int) or (size < 1 and size != ANY_SIZE):
            hint = "use a size of 1 or more, or -1 for any size"
            raise ConfigError(f"{subject} has a dimension of {size!r}", (*path, axis), hint)
    if any(run >= 2**63 for run in _runs(sizes)):
        raise ConfigError(f"{subject} has more elements than fit in 64 bits", path)


def _check_layout(tensor: Config, subject: str, path: FieldPath) -> None:
    dims = list(tensor["dims"])
    if tensor.get("format", "FORMAT_NONE") != "FORMAT_NONE" and len(dims) != 3:
        message = f"{subject} has {len(dims)} dims, and {tensor['format']} needs 3"
        hint = "remove 'format', or leave the batch dimension out of 'dims'"
        raise ConfigError(message, (*path, "format"), hint)
    if "reshape" not in tensor:
        return

    shape = list(tensor["reshape"]["shape"])
    before, after = _runs(dims), _runs(shape)
    if len(before) != len(after):
        hint = "give both the same number of variable dimensions (-1)"
    elif before == after:
        return
    elif len(before) == 1:
        hint = f"give both the same number of elements: they have {before[0]} and {after[0]}"
    else:
        hint = "give both the same number of elements before, between and after each -1"
    message = f"{subject} cannot be reshaped from {dims} to {shape}"
    raise ConfigError(message, (*path, "reshape"), hint)


def _runs(sizes: Sequence[int]) -> list[int]:
    """The number of elements in each run of fixed sizes, up to 2**63. A -1 ends a run."""
    runs = [1]
    for size in sizes:
        if size == ANY_SIZE:
            runs.append(1)
        else:
            runs[-1] = min(runs[-1] * size, 2**63)
    return runs


def _check_complete(tensor: Config, max_batch_size: int, subject: str, path: FieldPath) -> None:
    datatype = tensor["data_type"]
    if datatype == "TYPE_INVALID":
        hint = "add one, such as data_type: TYPE_FP32"
        raise ConfigError(f"{subject} has no data_type", (*path, "data_type"), hint)
    if datatype not in BY_CONFIG_NAME:
        message = f"{subject} has the unknown data_type {datatype!r}"
        hint = did_you_mean(str(datatype), BY_CONFIG_NAME)
        raise ConfigError(message, (*path, "data_type"), hint)
    if not tensor["dims"]:
        hint = "add its shape, such as dims: [1]"
        if max_batch_size:
            hint = "for one value a row, write dims: [1] reshape { shape: [] }"
        raise ConfigError(f"{subject} has no dims", (*path, "dims"), hint)
    if "reshape" in tensor and not tensor["reshape"]["shape"] and not max_batch_size:
        message = f"{subject} is reshaped to a scalar, in a model without a batch dimension"
        raise ConfigError(message, (*path, "reshape"), "remove 'reshape', or set max_batch_size")
