"""How a tensor's name and shape change on its way through an ensemble. Its bytes never move."""

from collections.abc import Sequence

from msgspec.structs import replace

from shoal.config.model import ModelSpec
from shoal.config.shapes import fits, rebatch, reshape, unsqueezed
from shoal.ipc.messages.inference import TensorRef
from shoal.scheduler.core.routing.generation import Generation


def from_request(inputs: list[TensorRef], spec: ModelSpec) -> list[TensorRef]:
    """Apply the `reshape` of each of the ensemble's own inputs."""
    for declared in spec.inputs:
        if (target := declared.reshape) is not None:
            inputs = [
                replace(one, shape=reshape(one.shape, declared.dims, target))
                if one.name == declared.name
                else one
                for one in inputs
            ]
    return inputs


def renamed(tensors: list[TensorRef], names: Sequence[tuple[str, str]]) -> list[TensorRef]:
    """Pick tensors by their old names, and rename them. An absent optional input is skipped."""
    chosen = []
    for old, new in names:
        for one in tensors:
            if one.name == old:
                chosen.append(replace(one, name=new))
    return chosen


def for_step(tensors: list[TensorRef], batched: bool, step: Generation) -> list[TensorRef]:
    """Add or remove the batch axis if only one of the producer and the step has one.

    `batched` says whether the producer has.
    """
    if batched == (step.spec.max_batch_size > 0):
        return tensors
    declared = step.checker.inputs
    return [
        replace(one, shape=rebatch(one.shape, declared[one.name].dims, not batched))
        if one.name in declared
        else one
        for one in tensors
    ]


def with_unit_axes(tensors: list[TensorRef], step: Generation) -> list[TensorRef]:
    """Add the axes of size 1 that a step declares, and that its inputs lack.

    XGBoost and LightGBM models give their outputs without such axes.
    """
    shapes = {one.name: step.spec.client_shape(one) for one in step.spec.inputs}
    return [replace(one, shape=unsqueezed(one.shape, shapes.get(one.name, ()))) for one in tensors]


def for_response(tensors: list[TensorRef], batched: bool, spec: ModelSpec) -> list[TensorRef]:
    """Give a step's outputs the batch axis and the `reshape` that the ensemble declares."""
    outputs = []
    for one in tensors:
        for declared in spec.outputs:
            if declared.name == one.name:
                break
        dims = declared.dims if declared.reshape is None else declared.reshape
        shape = one.shape
        if batched != (spec.max_batch_size > 0):
            shape = rebatch(shape, dims, not batched)
        if declared.reshape is not None and fits(shape[spec.max_batch_size > 0 :], dims):
            shape = reshape(shape, dims, declared.dims)
        outputs.append(one if shape is one.shape else replace(one, shape=shape))
    return outputs


def sort_as_declared(outputs: list[TensorRef], spec: ModelSpec) -> None:
    """Sort outputs as the ensemble declares them. The frontend applies a client's own order."""
    order = [tensor.name for tensor in spec.outputs]
    outputs.sort(key=lambda tensor: order.index(tensor.name))
