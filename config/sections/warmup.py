"""Checks the `model_warmup` section, and builds its `Warmup`s."""

from collections.abc import Iterator, Sequence

from shoal.config.datatypes import BY_CONFIG_NAME, DATATYPES
from shoal.config.model import Config, TensorSpec, Warmup, WarmupInput
from shoal.config.sections.sequences import supplied_names
from shoal.config.shapes import fits
from shoal.errors import ConfigError, FieldPath, did_you_mean


def warmup_inputs(config: Config) -> Iterator[tuple[FieldPath, WarmupInput]]:
    """Every input of the samples that run, with the checks that need no declared inputs."""
    for path, sample in _samples(config):
        for name, data in sample["inputs"].items():
            field = (*path, "inputs", name)
            yield field, _input(name, data, field)


def warmups(config: Config, inputs: Sequence[TensorSpec]) -> tuple[Warmup, ...]:
    most_rows = max(config["max_batch_size"], 1)
    names = dict.fromkeys([*(tensor.name for tensor in inputs), *supplied_names(config)])
    built = []
    for path, sample in _samples(config):
        subject = f"the warm-up sample {sample['name']!r}"
        if sample["batch_size"] > most_rows:
            message = f"{subject} has {sample['batch_size']} rows, over the limit of {most_rows}"
            hint = "lower its batch_size, or raise max_batch_size"
            raise ConfigError(message, (*path, "batch_size"), hint)
        given = {
            name: _input(name, data, (*path, "inputs", name))
            for name, data in sample["inputs"].items()
        }
        for tensor in inputs:
            if tensor.name in given:
                _check_match(given[tensor.name], tensor, (*path, "inputs", tensor.name))
            elif not tensor.optional:
                spare = given.keys() - names.keys()
                hint = "add it to the sample's 'inputs'"
                if did_you_mean(tensor.name, spare):
                    hint = f"check the spelling of {', '.join(map(repr, sorted(spare)))}"
                raise ConfigError(f"{subject} lacks the input {tensor.name!r}", path, hint)
        known = tuple(given[name] for name in names if name in given)
        built.append(Warmup(sample["name"], sample["batch_size"], max(sample["count"], 1), known))
    return tuple(built)


def warmup_warnings(config: Config) -> Iterator[ConfigError]:
    """Yield the parts of the section that Triton accepts but that have no effect."""
    declared = {tensor["name"] for tensor in config["input"]}
    for index, sample in enumerate(config["model_warmup"]):
        if not sample["batch_size"]:
            message = f"the warm-up sample {sample['name']!r} has no rows, so it does not run"
            yield ConfigError(message, ("model_warmup", index), "add batch_size: 1")
    for field, data in warmup_inputs(config):
        if declared and data.name not in declared and data.name not in supplied_names(config):
            hint = "the warm-up leaves it out, unless the model adds that input itself"
            yield ConfigError(f"{data.name!r} is not a declared input", field, hint)


def _samples(config: Config) -> Iterator[tuple[FieldPath, Config]]:
    for index, sample in enumerate(config["model_warmup"]):
        if sample["batch_size"]:
            yield ("model_warmup", index), sample


def _input(name: str, data: Config, path: FieldPath) -> WarmupInput:
    subject = f"the warm-up input {name!r}"
    if data.get("data_type") not in BY_CONFIG_NAME:
        raise ConfigError(f"{subject} has no data_type", path, "give it that of the model's input")
    dims = tuple(data.get("dims", ()))
    if any(size < 0 for size in dims):
        hint = "replace each -1 with the size to warm up with"
        raise ConfigError(f"{subject} has a variable dimension", (*path, "dims"), hint)
    # As in Triton, naming zero_data or random_data selects it, even with the value `false`.
    if not ("zero_data" in data or "random_data" in data or data.get("input_data_file")):
        hint = "add zero_data: true, random_data: true or an input_data_file"
        raise ConfigError(f"{subject} has no data", path, hint)
    datatype = BY_CONFIG_NAME[data["data_type"]].name
    return WarmupInput(name, datatype, dims, "random_data" in data, data.get("input_data_file", ""))


def _check_match(data: WarmupInput, tensor: TensorSpec, path: FieldPath) -> None:
    subject = f"the warm-up input {data.name!r}"
    if data.datatype != tensor.datatype:
        given, wanted = DATATYPES[data.datatype].config_name, DATATYPES[tensor.datatype].config_name
        message = f"{subject} is {given}, and the model takes {wanted}"
        raise ConfigError(message, (*path, "data_type"), f"write data_type: {wanted}")
    if not fits(data.dims, tensor.dims):
        message = f"{subject} has dims {list(data.dims)}, and the model takes {list(tensor.dims)}"
        hint = "give a shape that fits the input's dims, without the batch dimension"
        raise ConfigError(message, (*path, "dims"), hint)
