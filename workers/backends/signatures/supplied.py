"""Checks the tensors that no client sends: sequence controls, states and batch inputs."""

import json
from collections.abc import Iterator

from msgspec import Struct

from shoal.config.datatypes import DATATYPES
from shoal.config.model import ANY_SIZE, Config, ModelSpec, Shape
from shoal.errors import ConfigError, FieldPath, did_you_mean
from shoal.workers.backends.joining import model_dims
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor


class _SuppliedTensor(Struct, frozen=True):
    """A tensor that the server gives to the model or, for a state's output, takes from it."""

    role: str  # What errors call it, such as "control input".
    name: str
    datatype: str
    shape: Shape  # The whole shape, with any batch dimension.
    path: FieldPath
    is_output: bool = False

    def error(self, problem: str, hint: str) -> ConfigError:
        return ConfigError(f"{self.role} {self.name!r} {problem}", self.path, hint)


def supplied_inputs(config: Config) -> dict[str, FieldPath]:
    """Map each input that the server gives the model to its place in the configuration."""
    section = config.get("sequence_batching", {})
    paths: dict[str, FieldPath] = {}
    for field, key in (("control_input", "name"), ("state", "input_name")):
        for index, entry in enumerate(section.get(field, ())):
            paths[entry[key]] = ("sequence_batching", field, index)
    for index, entry in enumerate(config.get("batch_input", ())):
        paths |= dict.fromkeys(entry.get("target_name", ()), ("batch_input", index))
    empty_controls = [
        entry["name"] for entry in section.get("control_input", ()) if not entry["control"]
    ]
    return {name: path for name, path in paths.items() if name not in empty_controls}


def verify_supplied(spec: ModelSpec, signature: ModelSignature) -> set[str]:
    """Raise `ConfigError` if the model does not match a supplied tensor.

    Return the names of the supplied inputs.
    """
    paths = supplied_inputs(json.loads(spec.config_json))
    for supplied in _supplied_tensors(spec, paths):
        tensors = signature.outputs if supplied.is_output else signature.inputs
        if supplied.name not in tensors:
            kind = "outputs" if supplied.is_output else "inputs"
            names = ", ".join(repr(one.name) for one in tensors.values() if not one.is_initializer)
            hint = did_you_mean(supplied.name, tensors) or f"use one of its {kind}: {names}"
            raise supplied.error("is not in the model", hint)
        _check_datatype(supplied, tensors[supplied.name])
        _check_shape(supplied, tensors[supplied.name], spec.max_batch_size)
    return set(paths)


def _supplied_tensors(spec: ModelSpec, paths: dict[str, FieldPath]) -> Iterator[_SuppliedTensor]:
    # If there is only ever one request in a batch, the model may fix its batch dimension at 1.
    rows = 1 if spec.max_batch_size <= 1 else ANY_SIZE
    lead = (rows,) if spec.max_batch_size else ()
    for control in spec.sequences.controls if spec.sequences else ():
        path = paths[control.name]
        yield _SuppliedTensor("control input", control.name, control.datatype, (*lead, 1), path)
    for state in spec.sequences.states if spec.sequences else ():
        shape, path = (*lead, *state.dims), paths[state.input_name]
        yield _SuppliedTensor("state input", state.input_name, state.datatype, shape, path)
        yield _SuppliedTensor("state output", state.output_name, state.datatype, shape, path, True)
    ranks = {one.name: len(model_dims(one)) for one in spec.inputs}
    for each in spec.batch_inputs:
        shape = (ANY_SIZE,)
        if each.kind == "BATCH_ITEM_SHAPE":
            shape = (rows if lead else ANY_SIZE, ranks[each.source] + len(lead) - 1)
        elif each.kind in ("BATCH_ELEMENT_COUNT", "BATCH_ACCUMULATED_ELEMENT_COUNT"):
            shape = (rows,)
        yield _SuppliedTensor("batch input", each.name, each.datatype, shape, paths[each.name])


def _check_datatype(supplied: _SuppliedTensor, tensor: ModelTensor) -> None:
    configured = DATATYPES[supplied.datatype].config_name
    actual = DATATYPES[tensor.require_datatype()].config_name
    if configured != actual:
        problem = f"is {configured} in the configuration, but {actual} in the model"
        raise supplied.error(problem, "give it the same datatype in both")


def _check_shape(supplied: _SuppliedTensor, tensor: ModelTensor, max_batch_size: int) -> None:
    is_scalar = not max_batch_size and set(supplied.shape) == {1}
    if not tensor.shape and (is_scalar or supplied.is_output):  # An output's rank may be unknown.
        return
    agrees = len(supplied.shape) == len(tensor.shape) and all(
        size in (dim, ANY_SIZE) or (supplied.is_output and dim == ANY_SIZE)
        for dim, size in zip(supplied.shape, tensor.shape, strict=True)
    )
    if not agrees:
        problem = f"has the shape {list(supplied.shape)}, but the model has {list(tensor.shape)}"
        hint = "export the model with that shape"
        if supplied.role.startswith("state"):
            hint = "give the state the model's dims"
            hint += ", without the batch dimension" if max_batch_size else ""
        raise supplied.error(problem, hint)
