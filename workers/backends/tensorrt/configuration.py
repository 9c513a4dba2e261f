"""Completes a configuration from a plan, and checks one against it."""

import json
from collections.abc import Collection, Sequence

from shoal.config.devices import names_slice
from shoal.config.model import ANY_SIZE, Config, ModelSpec
from shoal.errors import ConfigError
from shoal.workers.backends.signatures.completion import complete_config
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor
from shoal.workers.backends.signatures.verification import verify_spec
from shoal.workers.backends.tensorrt.plan import Plan, PlanTensor
from shoal.workers.backends.tensorrt.profiles import OptimizationProfile, named_profiles


def complete(config: Config, plan: Plan) -> Config:
    # Every instance must complete the configuration alike, so the batch size is one that the
    # profiles of every group allow.
    groups = [
        named_profiles(plan.profiles, [one for one in group["profile"] if not names_slice(one)])
        for group in config.get("instance_group") or [{"profile": []}]
    ]
    rows = min(_max_rows(profiles, unstacked_inputs(config)) for profiles in groups)
    written = {one["name"]: one.get("dims") for one in (*config["input"], *config["output"])}
    # If a shape tensor is configured at its whole length, none of its values is left to count the
    # rows, so the model cannot batch.
    whole = any(one.is_shape and written.get(one.name) == list(one.shape) for one in plan.tensors)
    completed = complete_config(config, _signature(plan, True), 0 if whole else rows, always=True)
    if not completed.get("max_batch_size"):
        completed = complete_config(config, _signature(plan, False), 0)
    for side, tensors in (("input", plan.inputs), ("output", plan.outputs)):
        for entry in completed[side]:
            if entry["name"] in tensors and tensors[entry["name"]].is_shape:
                entry["is_shape_tensor"] = True
    return completed


def verify(spec: ModelSpec, plan: Plan, profiles: Sequence[OptimizationProfile]) -> None:
    config = json.loads(spec.config_json)
    for side, tensors in (("input", plan.inputs), ("output", plan.outputs)):
        for index, entry in enumerate(config[side]):
            if tensor := tensors.get(entry["name"]):
                _check_shape_tensor(spec, entry, tensor, (side, index, "is_shape_tensor"))
    verify_spec(spec, _signature(plan, spec.max_batch_size > 0))
    unstacked = unstacked_inputs(config)
    rows = _max_rows(profiles, unstacked)
    if spec.max_batch_size > rows and plan.inputs.keys() - unstacked:
        names = ", ".join(str(profile.index) for profile in profiles)
        raise ConfigError(
            f"max_batch_size is {spec.max_batch_size}, but the optimisation profiles in use "
            f"({names}) take at most {rows} rows",
            ("max_batch_size",),
            f"lower it to {rows}, or name a larger profile in instance_group",
        )


def unstacked_inputs(config: Config) -> set[str]:
    """Return the ragged inputs and batch inputs, whose axis 0 does not count the batch's rows."""
    names = {entry["name"] for entry in config["input"] if entry.get("allow_ragged_batch")}
    return names.union(*(entry["target_name"] for entry in config.get("batch_input", ())))


def _max_rows(profiles: Sequence[OptimizationProfile], unstacked: Collection[str]) -> int:
    """Return the largest batch that any of the profiles allows.

    If no input counts the rows, this is a guess: one row for each element of the smallest input.
    """
    limits = []
    for profile in profiles:
        firsts = {name: one.maximum[0] for name, one in profile.ranges.items() if one.maximum}
        stacked = [size for name, size in firsts.items() if name not in unstacked]
        limits.append(min(stacked or firsts.values(), default=0))
    return max(limits)


def _signature(plan: Plan, batched: bool) -> ModelSignature:
    def describe(tensor: PlanTensor) -> ModelTensor:
        shape = tensor.shape
        if tensor.is_shape and batched:
            # With batching, a shape tensor's first value counts the rows, and clients leave it out.
            shape = (ANY_SIZE, shape[0] - 1) if _can_count_rows(tensor) else ()
        return ModelTensor(tensor.name, tensor.datatype, shape, native_type=tensor.native_type)

    return ModelSignature(
        {name: describe(tensor) for name, tensor in plan.inputs.items()},
        {name: describe(tensor) for name, tensor in plan.outputs.items()},
    )


def _can_count_rows(tensor: PlanTensor) -> bool:
    return len(tensor.shape) == 1 and tensor.shape[0] > 1


def _check_shape_tensor(
    spec: ModelSpec, entry: Config, tensor: PlanTensor, field: tuple[str, int, str]
) -> None:
    subject = f"{field[0]} {tensor.name!r}"
    if entry.get("is_shape_tensor", False) != tensor.is_shape:
        problem = f"{subject} is {'' if tensor.is_shape else 'not '}a shape tensor in the plan"
        raise ConfigError(problem, field, f"write is_shape_tensor: {str(tensor.is_shape).lower()}")
    if not (tensor.is_shape and spec.max_batch_size):
        return
    if not _can_count_rows(tensor):
        problem = f"{subject} is a shape tensor of shape {list(tensor.shape)}, which cannot batch"
        hint = "set max_batch_size: 0, or build it with the number of rows as an added first value"
        raise ConfigError(problem, field, hint)
    if "reshape" in entry or entry.get("allow_ragged_batch"):
        problem = f"{subject} is a shape tensor, so it cannot be reshaped or ragged"
        raise ConfigError(problem, field, f"write only dims: [{tensor.shape[0] - 1}]")
    if spec.splits_oversized and field[0] == "input":
        problem = f"{subject} is a shape tensor, so its request cannot be split by rows"
        raise ConfigError(problem, field, "remove the parameter shoal.split_oversized")
