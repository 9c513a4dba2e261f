"""Checks a complete configuration against a model's signature."""

from typing import Literal

from msgspec import Struct

from shoal.config.datatypes import DATATYPES
from shoal.config.model import ANY_SIZE, ModelSpec, Shape, TensorSpec
from shoal.errors import ConfigError, did_you_mean
from shoal.workers.backends.joining import model_dims
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor
from shoal.workers.backends.signatures.supplied import verify_supplied


class _ConfiguredTensor(Struct, frozen=True):
    """One input or output of the configuration, with its position there, for errors."""

    kind: Literal["input", "output"]
    index: int
    spec: TensorSpec

    @property
    def shape_field(self) -> str:
        return "dims" if self.spec.reshape is None else "reshape"

    def error(self, problem: str, field: str, hint: str) -> ConfigError:
        message = f"{self.kind} {self.spec.name!r} {problem}"
        return ConfigError(message, (self.kind, self.index, field), hint)


def verify_spec(spec: ModelSpec, signature: ModelSignature) -> None:
    """Raise `ConfigError` for the first thing in `spec` that the model cannot do."""
    supplied = verify_supplied(spec, signature)
    for index, tensor_spec in enumerate(spec.inputs):
        if tensor_spec.name in supplied:
            continue  # The server's value replaces whatever a client sends.
        entry = _ConfiguredTensor("input", index, tensor_spec)
        tensor = _find(entry, signature.inputs)
        _check_optional(entry, tensor)
        _check_datatype(entry, tensor)
        if tensor_spec.ragged:
            _check_ragged(entry, tensor)
        else:
            _check_shape(entry, tensor, spec.max_batch_size)
    # A scattered output needs only the right number of elements, which a run will show.
    scattered = {each.name for each in spec.batch_outputs}
    for index, tensor_spec in enumerate(spec.outputs):
        entry = _ConfiguredTensor("output", index, tensor_spec)
        tensor = _find(entry, signature.outputs)
        _check_datatype(entry, tensor)
        if tensor.is_sequence and spec.max_batch_size:
            problem = "is a sequence of tensors, which cannot be split by rows"
            raise entry.error(problem, "name", "remove it, or set max_batch_size: 0")
        # An empty shape may mean an unknown rank, and then only a run can show a mismatch.
        if tensor.shape and tensor.name not in scattered:
            _check_shape(entry, tensor, spec.max_batch_size)
    _check_every_input_is_fed(spec, signature, supplied)


def _find(entry: _ConfiguredTensor, tensors: dict[str, ModelTensor]) -> ModelTensor:
    if tensor := tensors.get(entry.spec.name):
        return tensor
    names = ", ".join(repr(each.name) for each in tensors.values() if not each.is_initializer)
    hint = did_you_mean(entry.spec.name, tensors) or f"use one of its {entry.kind}s: {names}"
    raise entry.error("is not in the model", "name", hint)


def _check_optional(entry: _ConfiguredTensor, tensor: ModelTensor) -> None:
    if entry.spec.optional and not tensor.optional:
        hint = "remove `optional`, or give the input an initializer in the model"
        raise entry.error("is optional, but the model always needs it", "optional", hint)


def _check_ragged(entry: _ConfiguredTensor, tensor: ModelTensor) -> None:
    if tensor.shape != (ANY_SIZE,):
        problem = f"is ragged, so it comes flattened, but the model has {list(tensor.shape)}"
        hint = "export the model with one variable axis there, or remove allow_ragged_batch"
        raise entry.error(problem, "allow_ragged_batch", hint)


def _check_every_input_is_fed(
    spec: ModelSpec, signature: ModelSignature, supplied: set[str]
) -> None:
    listed = {tensor.name for tensor in spec.inputs} | supplied
    for tensor in signature.inputs.values():
        if not tensor.optional and tensor.name not in listed:
            data_type = DATATYPES[tensor.require_datatype()].config_name
            dims = list(tensor.shape[1:] if spec.max_batch_size else tensor.shape)
            reshape = " reshape { shape: [] }" if spec.max_batch_size and not dims else ""
            fields = f'name: "{tensor.name}" data_type: {data_type} dims: {dims or [1]}{reshape}'
            raise ConfigError(
                f"the model needs input {tensor.name!r}, which the configuration does not list",
                ("input",),
                f"add input {{ {fields} }}",
            )


def _check_datatype(entry: _ConfiguredTensor, tensor: ModelTensor) -> None:
    configured = DATATYPES[entry.spec.datatype].config_name
    actual = DATATYPES[tensor.require_datatype()].config_name
    if configured != actual:
        problem = f"is {configured} in the configuration, but {actual} in the model"
        raise entry.error(problem, "data_type", f"write data_type: {actual}")


def _check_shape(entry: _ConfiguredTensor, tensor: ModelTensor, max_batch_size: int) -> None:
    if max_batch_size:
        _check_can_batch(entry, tensor, max_batch_size)
    dims = model_dims(entry.spec)
    shape = tensor.shape[1:] if max_batch_size else tensor.shape
    if not tensor.shape and all(dim == 1 for dim in dims):
        return  # Dims such as [1] are how a configuration describes a scalar.

    field = entry.shape_field
    hint = f"write {_as_config_text(field, shape, bool(max_batch_size))}"
    if max_batch_size and len(dims) == len(tensor.shape):
        problem = (
            f"repeats the batch dimension as axis 0 of {field} {list(dims)}: max_batch_size "
            f"already adds that axis, and the model's whole shape is {list(tensor.shape)}"
        )
        raise entry.error(problem, field, f"{hint}, or set max_batch_size: 0")
    if len(dims) != len(shape):
        after_batch = " after the batch dimension" if max_batch_size else ""
        problem = f"has {field} {list(dims)}, but the model has {list(shape)}{after_batch}"
        if not max_batch_size and tensor.can_batch and len(dims) == len(shape) - 1:
            hint = f"set max_batch_size above 0, or {hint}"
        raise entry.error(problem, field, hint)
    for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
        # A -1 where the model is fixed is harmless on an output. On an input, it would let in
        # requests that the model cannot take.
        is_loose_output = entry.kind == "output" and dim == ANY_SIZE
        if size not in (dim, ANY_SIZE) and not is_loose_output:
            problem = f"has {dim} on axis {axis} of {field}, but the model fixes it at {size}"
            raise entry.error(problem, field, hint)


def _check_can_batch(entry: _ConfiguredTensor, tensor: ModelTensor, max_batch_size: int) -> None:
    if tensor.can_batch or (max_batch_size == 1 and tensor.shape[:1] == (1,)):
        return
    reason = f"axis 0 is fixed at {tensor.shape[0]}" if tensor.shape else "it is a scalar"
    raise ConfigError(
        f"max_batch_size is {max_batch_size}, but the model cannot batch {entry.kind} "
        f"{tensor.name!r}: its shape is {list(tensor.shape)}, so {reason}",
        ("max_batch_size",),
        "set max_batch_size: 0 and give whole shapes in dims, "
        "or export the model with a variable first axis",
    )


def _as_config_text(field: str, shape: Shape, batched: bool) -> str:
    """Return the text of config.pbtxt that says that the model uses `shape`, for a hint."""
    if field == "reshape" and (shape or batched):
        return f"reshape {{ shape: {list(shape)} }}"
    if shape:
        return f"dims: {list(shape)}"
    return "dims: [1] reshape { shape: [] }" if batched else "dims: [1]"
