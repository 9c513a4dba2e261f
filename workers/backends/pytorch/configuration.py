"""Completes and checks a configuration, as far as the model's format allows."""

import json
from collections.abc import Mapping, Sequence

from msgspec import Struct

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import ANY_SIZE, Config, ModelSpec, Shape
from shoal.errors import ConfigError, FieldPath
from shoal.workers.backends.joining import model_dims
from shoal.workers.backends.pytorch.naming import bind_inputs, bind_outputs
from shoal.workers.backends.pytorch.program import ProgramPort, TorchProgram
from shoal.workers.backends.signatures.completion import complete_config
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor
from shoal.workers.backends.signatures.supplied import supplied_inputs
from shoal.workers.backends.signatures.verification import verify_spec


class BoundOutput(Struct, frozen=True):
    """Which of the program's results a configured output is, and what it must look like."""

    index: int  # The position among the program's results.
    datatype: str
    dims: Shape  # The shape as the model sees it, without the batch dimension.


class PortBindings(Struct, frozen=True):
    """Which port of the program each configured name stands for."""

    inputs: dict[str, int]  # The index of each input's port.
    outputs: dict[str, BoundOutput]  # This includes the outputs of sequence states.


def complete(config: Config, program: TorchProgram, default_max_batch_size: int) -> Config:
    """Auto-complete the configuration. Only the archive formats describe their tensors."""
    ports = (program.inputs or (), program.outputs or ())
    described = [bool(side) and side[0].shape is not None for side in ports]
    for kind, is_described in zip(("input", "output"), described, strict=True):
        if not (config[kind] or is_described):
            hint = f"list each {kind}, with its data_type and dims"
            raise ConfigError(f"the model's file does not describe its {kind}s", (kind,), hint)
    if not any(described):
        return config
    inputs = _by_name(ports[0], bind_inputs(config, program))
    outputs = _by_name(ports[1], bind_outputs(config, program, False)) if described[1] else {}
    # Axis 0 is a batch dimension only if all the tensors share it.
    tensors = [port for port in (*inputs.values(), *outputs.values()) if port.datatype]
    is_shared = described[1] and len({port.rows_symbol for port in tensors}) == 1
    rows = min(default_max_batch_size, *(s.max_rows or default_max_batch_size for s in tensors))
    signature = ModelSignature(_tensors(inputs), _tensors(outputs))
    return complete_config(config, signature, rows if is_shared else 0)


def bind(spec: ModelSpec, program: TorchProgram, in_order: bool) -> PortBindings:
    """Bind the configured names to ports, or raise `ConfigError` if the program does not match.

    With `in_order`, outputs are bound by their order alone.
    """
    config = json.loads(spec.config_json)
    inputs, places = bind_inputs(config, program), bind_outputs(config, program, in_order)
    states = spec.sequences.states if spec.sequences else ()
    outputs = {
        s.output_name: BoundOutput(places[s.output_name], s.datatype, s.dims) for s in states
    }
    outputs |= {
        t.name: BoundOutput(places[t.name], t.datatype, model_dims(t)) for t in spec.outputs
    }
    _check_strings_are_lists(spec)
    ports = _by_name(program.inputs or (), inputs) if program.inputs is not None else {}
    if program.is_archive:
        results = _tensors(_by_name(program.outputs or (), places))
        # What the file does not say of an output is checked after each run.
        for name in (n for n, one in outputs.items() if _is_undescribed(program, one.index)):
            results[name] = ModelTensor(name, outputs[name].datatype, ())
        verify_spec(spec, ModelSignature(_tensors(ports), results))
        _check_rows(spec, ports)
    elif program.inputs is not None:
        _check_arguments(spec, ports, supplied_inputs(config))
    return PortBindings(inputs, outputs)


def _is_undescribed(program: TorchProgram, index: int) -> bool:
    return program.outputs is None or program.outputs[index].shape is None


def _by_name(ports: Sequence[ProgramPort], bound: Mapping[str, int]) -> dict[str, ProgramPort]:
    """Key each port by its configured name or, if it has none, by a name that no other port has."""
    configured = {index: name for name, index in bound.items()}
    uses = [name for port in ports for name in port.names]
    named = {}
    for index, port in enumerate(ports):
        free = (name for name in port.names if uses.count(name) == 1 and name not in bound)
        named[configured.get(index) or next(free, f"{port.names[0]}__{index}")] = port
    return named


def _tensors(ports: Mapping[str, ProgramPort]) -> dict[str, ModelTensor]:
    return {
        name: ModelTensor(name, port.datatype, port.shape or (), native_type=port.native_type)
        for name, port in ports.items()
    }


def _check_rows(spec: ModelSpec, ports: Mapping[str, ProgramPort]) -> None:
    for tensor in spec.inputs:
        limit = ports[tensor.name].max_rows
        if limit is not None and not tensor.ragged and limit < spec.max_batch_size:
            raise ConfigError(
                f"max_batch_size is {spec.max_batch_size}, but the model takes at most "
                f"{limit} rows of input {tensor.name!r}",
                ("max_batch_size",),
                f"write max_batch_size: {limit}, or export the model with a larger `max`",
            )


def _check_strings_are_lists(spec: ModelSpec) -> None:
    lead = (ANY_SIZE,) if spec.max_batch_size else ()
    for kind, tensors in (("input", spec.inputs), ("output", spec.outputs)):
        for index, tensor in enumerate(tensors):
            shape = (*lead, *model_dims(tensor))
            if tensor.datatype == BYTES and len(shape) > 1 and not tensor.ragged:
                raise ConfigError(
                    f"{kind} {tensor.name!r} has the shape {list(shape)}, "
                    "but PyTorch takes and gives strings only as a flat List[str]",
                    (kind, index, "dims"),
                    "write dims: [1] reshape { shape: [] }" if lead else "write dims: [-1]",
                )


def _check_arguments(
    spec: ModelSpec, ports: Mapping[str, ProgramPort], supplied: Mapping[str, FieldPath]
) -> None:
    """Check the inputs of TorchScript, whose arguments have types but no datatypes or shapes."""
    datatypes = {tensor.name: tensor.datatype for tensor in spec.inputs}
    datatypes |= {each.name: each.datatype for each in spec.batch_inputs}
    if spec.sequences:
        datatypes |= {control.name: control.datatype for control in spec.sequences.controls}
        datatypes |= {state.input_name: state.datatype for state in spec.sequences.states}
    paths = {one.name: ("input", index) for index, one in enumerate(spec.inputs)} | dict(supplied)
    optional = {tensor.name for tensor in spec.inputs if tensor.optional}
    for name, port in ports.items():
        argument = f"forward's argument {port.names[0]!r}"
        if name not in datatypes:
            if port.required:
                message = f"the configuration has no input for {argument}"
                raise ConfigError(message, ("input",), "add one, or give the argument a default")
            continue
        fits = port.datatype == BYTES if datatypes[name] == BYTES else port.native_type == "Tensor"
        if not fits:
            raise ConfigError(
                f"input {name!r} is {DATATYPES[datatypes[name]].config_name}, "
                f"but {argument} has the type {port.native_type}",
                paths[name],
                "take a Tensor, a List[str] for TYPE_STRING, or only a Dict[str, Tensor]",
            )
        if name in optional and port.required:
            hint = "remove `optional`, or make the argument an Optional[Tensor]"
            message = f"input {name!r} is optional, but the model always needs it"
            raise ConfigError(message, (*paths[name], "optional"), hint)
