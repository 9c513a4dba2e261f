"""Checks that an ensemble's tensors fit the models that its steps call.

The scheduler's core imports this, so it must not import protobuf or NumPy.
"""

from collections.abc import Container, Iterator, Mapping, Sequence

import msgspec

from shoal.config.datatypes import DATATYPES
from shoal.config.model import ANY_SIZE, ModelSpec, Shape, TensorSpec
from shoal.config.sections.parameters import SPLIT_OVERSIZED
from shoal.config.sections.steps import step_field
from shoal.errors import ConfigError, FieldPath, did_you_mean

_MAX_LISTED = 20


class _TensorDeclaration(msgspec.Struct, frozen=True):
    """What one producer or consumer declares about a tensor of the ensemble."""

    tensor: str  # The ensemble's name for the tensor.
    described: str  # Who declares it, in words for a message.
    field: FieldPath
    datatype: str
    dims: Shape
    batched: bool

    @property
    def shape(self) -> Shape:
        return (ANY_SIZE, *self.dims) if self.batched else self.dims


def check_step(spec: ModelSpec, index: int, model: ModelSpec) -> None:
    """Raise `ConfigError` unless `model` can be this step, whatever the other steps are."""
    _check_mapping(spec, index, model)
    declarations = list(_step_declarations(spec, index, model))
    # Look only at the tensors that this step maps, because the scheduler calls this for each of up
    # to 1,000 steps.
    mapped = {declared.tensor for declared in declarations}
    _check_declarations([*_own_declarations(spec, mapped), *declarations])


def check_links(spec: ModelSpec, models: Sequence[ModelSpec | None]) -> None:
    """Raise `ConfigError` unless `models`, one for each step, fit the steps and each other.

    `None` stands for a model whose tensors are not known, and fits anything.
    """
    declarations = list(_own_declarations(spec))
    for index, model in enumerate(models):
        if model is not None:
            _check_mapping(spec, index, model)
            declarations += _step_declarations(spec, index, model)
    _check_declarations(declarations)


def unknown_model(spec: ModelSpec, index: int, known: Sequence[str]) -> ConfigError:
    """The error for step `index`, whose model is not among the `known` ones."""
    name = spec.steps[index].model
    near = did_you_mean(name, (each for each in known if each not in (spec.name, name)))
    message = f"a step names the model {name!r}, which is not in the repository"
    return ConfigError(message, step_field(index, "model_name"), near or "add it, or name another")


def missing_version(spec: ModelSpec, index: int, served: Sequence[int]) -> ConfigError:
    """The error for step `index`, whose version is not among the `served` ones."""
    step = spec.steps[index]
    versions = ", ".join(map(str, sorted(served))) or "none"
    hint = "select it in that model's version_policy, or write model_version: -1 for the default"
    if step.version == 0:
        hint = "a step without model_version asks for 0; write model_version: -1 for the default"
    message = f"a step needs version {step.version} of {step.model!r}, which serves {versions}"
    return ConfigError(message, step_field(index, "model_version"), hint)


def as_decoupled(spec: ModelSpec) -> ModelSpec:
    """`spec` marked as decoupled, for an ensemble that has a decoupled step."""
    config = msgspec.json.decode(spec.config_json)
    config["model_transaction_policy"] = {"decoupled": True}
    config_json = msgspec.json.encode(config).decode()
    return msgspec.structs.replace(spec, decoupled=True, cached=False, config_json=config_json)


def with_step_labels(spec: ModelSpec, models: Sequence[ModelSpec]) -> ModelSpec:
    """Give each output without labels the labels of the step's output that it comes from."""
    labels = {
        step.outputs[tensor.name]: tensor.labels
        for step, model in zip(spec.steps, models, strict=True)
        for tensor in model.outputs
        if tensor.name in step.outputs
    }
    outputs = tuple(
        msgspec.structs.replace(one, labels=one.labels or labels.get(one.name, ()))
        for one in spec.outputs
    )
    return msgspec.structs.replace(spec, outputs=outputs)


def _check_mapping(spec: ModelSpec, index: int, model: ModelSpec) -> None:
    step = spec.steps[index]
    _check_names(index, model, "input", step.inputs, model.inputs)
    _check_names(index, model, "output", step.outputs, model.outputs)
    for tensor in model.inputs:
        if not tensor.optional and tensor.name not in step.inputs:
            message = f"{model.name!r} needs the input {tensor.name!r}, which its step does not map"
            hint = f'add input_map {{ key: "{tensor.name}" value: "..." }}'
            raise ConfigError(message, step_field(index, "input_map"), hint)
    if spec.splits_oversized and (model.decoupled or model.iterative or model.sequences):
        kind = "is decoupled" if model.decoupled else "has sequence_batching"
        message = f"the ensemble cannot split its requests: its step {model.name!r} {kind}"
        raise ConfigError(message, ("parameters", SPLIT_OVERSIZED), f"remove {SPLIT_OVERSIZED}")
    if 0 < model.max_batch_size < spec.max_batch_size and not model.splits_oversized:
        raise ConfigError(
            f"the ensemble takes batches of {spec.max_batch_size}, "
            f"and its step {model.name!r} only of {model.max_batch_size}",
            ("max_batch_size",),
            f"lower it to {model.max_batch_size}, or raise max_batch_size in {model.name!r}, "
            f"or set {SPLIT_OVERSIZED} there",
        )


def _check_names(
    index: int,
    model: ModelSpec,
    side: str,
    mapping: Mapping[str, str],
    tensors: Sequence[TensorSpec],
) -> None:
    names = [tensor.name for tensor in tensors]
    for key, value in mapping.items():
        if key in names:
            continue
        if value in names and value not in mapping:
            hint = f"the key is the model's name for the tensor: did you mean {value!r}?"
        else:
            listed = ", ".join(map(repr, names[:_MAX_LISTED])) or "none"
            hint = did_you_mean(key, (name for name in names if name not in mapping))
            hint = hint or f"its {side}s are {listed}"
        field = step_field(index, f"{side}_map", key)
        raise ConfigError(f"{model.name!r} has no {side} {key!r}", field, hint)


def _own_declarations(
    spec: ModelSpec, only: Container[str] | None = None
) -> Iterator[_TensorDeclaration]:
    """The ensemble's inputs and outputs as its steps see them, which is after any reshape."""
    for side, tensors in (("input", spec.inputs), ("output", spec.outputs)):
        for index, tensor in enumerate(tensors):
            if only is not None and tensor.name not in only:
                continue
            yield _TensorDeclaration(
                tensor=tensor.name,
                described=f"the ensemble's {side}",
                field=(side, index),
                datatype=tensor.datatype,
                dims=tensor.dims if tensor.reshape is None else tensor.reshape,
                batched=spec.max_batch_size > 0,
            )


def _step_declarations(
    spec: ModelSpec, index: int, model: ModelSpec
) -> Iterator[_TensorDeclaration]:
    step = spec.steps[index]
    sides = (("input", model.inputs, step.inputs), ("output", model.outputs, step.outputs))
    for side, tensors, mapping in sides:
        for tensor in tensors:
            if tensor.name in mapping:
                yield _TensorDeclaration(
                    tensor=mapping[tensor.name],
                    described=f"the {side} {tensor.name!r} of {model.name!r}",
                    field=step_field(index, f"{side}_map", tensor.name),
                    datatype=tensor.datatype,
                    dims=tensor.dims,
                    batched=model.max_batch_size > 0,
                )


def _check_declarations(declarations: Sequence[_TensorDeclaration]) -> None:
    """Compare each declaration with the first one of the same tensor, as Triton does.

    Comparing every pair would refuse ensembles that work, because a model's outputs need not have
    the shape that it declares.
    """
    firsts: dict[str, _TensorDeclaration] = {}
    for declared in declarations:
        first = firsts.setdefault(declared.tensor, declared)
        if first.datatype != declared.datatype:
            one, other = (DATATYPES[each.datatype].config_name for each in (first, declared))
            hint = "give both the same data_type, or add a step that converts"
        elif not (_agree(first.dims, declared.dims) or _agree(first.shape, declared.shape)):
            one, other = str(list(first.shape)), str(list(declared.shape))
            hint = "make their dims agree, or use -1 for a size that varies"
            if first.batched or declared.batched:
                hint += "; max_batch_size adds the first -1"
        else:
            continue
        message = (
            f"{declared.tensor!r} is {one} as {first.described}, "
            f"but {other} as {declared.described}"
        )
        raise ConfigError(message, declared.field, hint)


def _agree(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(
        left == right or ANY_SIZE in (left, right) for left, right in zip(one, other, strict=True)
    )
