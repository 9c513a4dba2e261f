"""Builds a `ModelSpec` from a configuration that its backend has completed.

Workers and the scheduler's core import this, so it must not import protobuf or NumPy.
"""

import msgspec

from shoal.config.model import Config, ModelSource, ModelSpec
from shoal.config.pbtxt.defaults import BATCHING_IS_OFF, with_defaults
from shoal.config.sections.batching import batching, check_written_batching
from shoal.config.sections.model_options import live_part, without_live_part
from shoal.config.sections.padding import padding, written_padding
from shoal.config.sections.parameters import (
    SPLIT_OVERSIZED,
    max_concurrent_batches,
    read_parameter,
    switch,
)
from shoal.config.sections.ragged import batch_inputs, batch_outputs, check_written_ragged
from shoal.config.sections.response_cache import is_cached
from shoal.config.sections.sequences import sequences, with_supplied_optional
from shoal.config.sections.signature import check_written_tensors, tensor_specs
from shoal.config.sections.steps import check_steps, is_ensemble, step_specs
from shoal.config.sections.support import refuse_unsupported
from shoal.config.sections.warmup import warmups
from shoal.errors import ConfigError


def build_spec(config: Config, labels: dict[str, tuple[str, ...]]) -> ModelSpec:
    """Fill in the defaults of what the backend added, and check the whole. Raises `ConfigError`."""
    config = with_defaults(config)
    config.pop(BATCHING_IS_OFF, None)
    check_written(config)
    inputs = with_supplied_optional(config, tensor_specs(config, "input", {}))
    outputs = tensor_specs(config, "output", labels)
    sequencing = sequences(config)
    spec = ModelSpec(
        name=config["name"],
        platform=config["platform"] or config["backend"],
        max_batch_size=config["max_batch_size"],
        inputs=inputs,
        outputs=outputs,
        batching=batching(config, direct=sequencing is not None and sequencing.direct),
        decoupled=config.get("model_transaction_policy", {}).get("decoupled", False),
        warmups=warmups(config, inputs),
        config_json=msgspec.json.encode(config).decode(),
        steps=step_specs(config),
        max_inflight_requests=config.get("ensemble_scheduling", {}).get("max_inflight_requests", 0),
        iterative=config.get("sequence_batching", {}).get("iterative_sequence", False),
        sequences=sequencing,
        batch_inputs=batch_inputs(config, inputs),
        batch_outputs=batch_outputs(config, inputs, outputs),
        cached=is_cached(config),
    )
    return msgspec.structs.replace(
        spec, padding=padding(config, spec), splits_oversized=_splits_oversized(config, spec)
    )


def refresh_spec(spec: ModelSpec, source: ModelSource) -> ModelSpec:
    """`spec` with the settings that change without a restart taken from a newer `source`."""
    old = msgspec.json.decode(spec.config_json)
    fixed, live = without_live_part(old), live_part(source.config)
    config = fixed | live | {"parameters": fixed["parameters"] | live["parameters"]}
    if config == old:
        return spec
    return msgspec.structs.replace(spec, config_json=msgspec.json.encode(config).decode())


def check_written(config: Config) -> None:
    """Raise `ConfigError` for a fault that no auto-completion could fix."""
    refuse_unsupported(config)
    max_batch_size = config["max_batch_size"]
    if not isinstance(max_batch_size, int) or max_batch_size < 0:
        hint = "use a positive number, or 0 for a model without a batch dimension"
        raise ConfigError(f"max_batch_size is {max_batch_size!r}", ("max_batch_size",), hint)
    check_written_tensors(config)
    if is_ensemble(config):
        check_steps(config)
    check_written_batching(config)
    check_written_ragged(config)
    # Each of these raises on a bad value. Their results are not needed yet.
    sequences(config)
    written_padding(config)
    max_concurrent_batches(config)
    read_parameter(config, SPLIT_OVERSIZED, switch)


def _splits_oversized(config: Config, spec: ModelSpec) -> bool:
    if not read_parameter(config, SPLIT_OVERSIZED, switch):
        return False
    remove = f"remove {SPLIT_OVERSIZED}"
    for unfit, subject, hint in (
        ("sequence_batching" in config, "a model with sequence_batching", remove),
        (spec.decoupled, "a decoupled model", remove),
        (not spec.max_batch_size, "a model without a batch dimension", "set max_batch_size"),
    ):
        if unfit:
            message = f"{subject} cannot split its requests"
            raise ConfigError(message, ("parameters", SPLIT_OVERSIZED), hint)
    return True
