"""Auto-completion: fills in a configuration from the model's signature."""

import copy
import logging
from collections.abc import Collection
from typing import Final

from shoal.config.datatypes import DATATYPES
from shoal.config.model import ANY_SIZE, Config
from shoal.config.pbtxt.defaults import BATCHING_IS_OFF
from shoal.errors import ConfigError
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor
from shoal.workers.backends.signatures.supplied import supplied_inputs

_log: Final = logging.getLogger(__name__)


def complete_config(
    config: Config, signature: ModelSignature, default_max_batch_size: int, always: bool = False
) -> Config:
    """Return a copy of `config` with what it leaves out added.

    Whatever `config` gets wrong stays, for `verify_spec` to explain.

    Batching is turned on if every tensor allows it, and `config` leaves out its inputs or its
    outputs. With `always`, it is turned on even if `config` lists both. It is never turned on if
    `config` says `max_batch_size: 0`.
    """
    config = copy.deepcopy(config)
    # As in Triton, a configuration that lists both has already said how it wants to batch.
    is_partial = always or not (config.get("input") and config.get("output"))
    states = config.get("sequence_batching", {}).get("state", ())
    state_outputs = {state.get("output_name") for state in states}
    config["input"] = config.get("input") or _list_inputs(signature, supplied_inputs(config))
    config["output"] = config.get("output") or _list_outputs(signature, state_outputs, config)
    inputs = _pair(config["input"], signature.inputs)
    outputs = _pair(config["output"], signature.outputs)

    # For ragged inputs and scattered outputs, the model's shape is that of the whole batch. It says
    # nothing about the shape in one request.
    scattered = {name for each in config.get("batch_output", ()) for name in each["target_name"]}
    flat = [pair for pair in inputs if pair[0].get("allow_ragged_batch")]
    flat += [pair for pair in outputs if pair[1].name in scattered]
    for entry, tensor in flat:
        entry["dims"] = entry.get("dims") or [ANY_SIZE]
        _fill(entry, tensor, batched=False)
    inputs, outputs = ([one for one in pairs if one not in flat] for pairs in (inputs, outputs))

    stacked = inputs + outputs + _sequence_inputs(config, signature)
    if (
        is_partial
        and BATCHING_IS_OFF not in config
        and all(_allows_batching(*pair) for pair in stacked)
    ):
        config["max_batch_size"] = config.get("max_batch_size") or default_max_batch_size
        if config["max_batch_size"] > 1 and "sequence_batching" not in config:
            config.setdefault("dynamic_batching", {})

    batched = bool(config.get("max_batch_size"))
    for entry, tensor in inputs + outputs:
        _fill(entry, tensor, batched)
    for entry, tensor in inputs:
        _narrow(entry, tensor, batched)
    return config


def _list_inputs(signature: ModelSignature, supplied: Collection[str]) -> list[Config]:
    return [
        {"name": tensor.name, "optional": tensor.optional}
        for tensor in signature.inputs.values()
        if not tensor.is_initializer and tensor.name not in supplied
        if tensor.datatype or not tensor.optional
    ]


def _list_outputs(
    signature: ModelSignature, states: Collection[str], config: Config
) -> list[Config]:
    """List the outputs that can be served, and warn of the others.

    A sequence's state stays in the server, so it is listed only if the model has no other output.
    """
    names, omitted = [], {}
    for tensor in signature.outputs.values():
        if not tensor.datatype:
            omitted[tensor.name] = f"it is a {tensor.native_type}"
        elif tensor.is_sequence and config.get("max_batch_size"):
            omitted[tensor.name] = "it is a sequence, which needs max_batch_size: 0"
        else:
            names.append(tensor.name)
    for name, reason in omitted.items():
        if not names:
            message = f"the model has no output that can be served, not even {name!r}: {reason}"
            raise ConfigError(message, hint="export the model with a plain tensor there")
        _log.warning("output %r is not served: %s", name, reason)
    return [{"name": name} for name in [name for name in names if name not in states] or names]


def _sequence_inputs(config: Config, signature: ModelSignature) -> list[tuple[Config, ModelTensor]]:
    """Pair the sequence batcher's controls and states with the model's inputs, as `_pair` does."""
    section = config.get("sequence_batching", {})
    entries = [{"name": one.get("name"), "dims": [1]} for one in section.get("control_input", ())]
    entries += [state | {"name": state.get("input_name")} for state in section.get("state", ())]
    return _pair(entries, signature.inputs)


def _pair(
    entries: list[Config], tensors: dict[str, ModelTensor]
) -> list[tuple[Config, ModelTensor]]:
    """Pair each entry of the configuration with the model's tensor of that name, if any."""
    return [(entry, tensors[entry["name"]]) for entry in entries if entry.get("name") in tensors]


def _allows_batching(entry: Config, tensor: ModelTensor) -> bool:
    """Return whether axis 0 is variable, and the entry's `dims` do not already include it."""
    dims = entry["reshape"].get("shape", []) if "reshape" in entry else entry.get("dims", [])
    return tensor.can_batch and not tensor.is_sequence and len(dims) < len(tensor.shape)


def _fill(entry: Config, tensor: ModelTensor, batched: bool) -> None:
    """Give the entry the model's datatype and dims, where it has none of its own."""
    if entry.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
        entry["data_type"] = DATATYPES[tensor.require_datatype()].config_name
    if entry.get("dims"):
        return
    dims = list(tensor.shape[1:] if batched else tensor.shape)
    if tensor.rank_is_unknown:
        dims = [ANY_SIZE]
    entry["dims"] = dims or [1]  # A configuration cannot have empty dims.
    if batched and not dims:
        entry["reshape"] = {"shape": []}


def _narrow(entry: Config, tensor: ModelTensor, batched: bool) -> None:
    """Replace each -1 that the model fixes, so that other sizes are refused before they queue."""
    shape = tensor.shape[1:] if batched else tensor.shape
    if "reshape" in entry or len(entry["dims"]) != len(shape):
        return
    entry["dims"] = [
        size if dim == ANY_SIZE else dim for dim, size in zip(entry["dims"], shape, strict=True)
    ]
