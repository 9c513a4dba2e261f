"""The defaults that Triton shows in a model's configuration. Python models rely on those keys.

Protobuf's own defaults are repeated here for the parts that a backend may add, because workers do
not load the schema.
"""

from copy import deepcopy

from shoal.config.model import Config

# Protobuf cannot tell `max_batch_size: 0` from no value. This key is added to a configuration that
# writes the 0 explicitly, so that auto-completion leaves batching off. `build_spec` removes it.
BATCHING_IS_OFF = "batching_is_off"

_SEQUENCE_IDLE_US = 1_000_000

_MODEL: Config = {
    "name": "",
    "platform": "",
    "backend": "",
    "runtime": "",
    "version_policy": {"latest": {"num_versions": 1}},
    "max_batch_size": 0,
    "input": [],
    "output": [],
    "batch_input": [],
    "batch_output": [],
    "instance_group": [],
    "default_model_filename": "",
    "cc_model_filenames": {},
    "metric_tags": {},
    "parameters": {},
    "model_warmup": [],
}
_TENSOR: Config = {
    "name": "",
    "data_type": "TYPE_INVALID",
    "dims": [],
    "is_shape_tensor": False,
    "is_non_linear_format_io": False,
}
_INSTANCE_GROUP: Config = {
    "name": "",
    "kind": "KIND_AUTO",
    "count": 0,
    "gpus": [],
    "secondary_devices": [],
    "profile": [],
    "passive": False,
    "host_policy": "",
}
_QUEUE_POLICY: Config = {
    "timeout_action": "REJECT",
    "default_timeout_microseconds": 0,
    "allow_timeout_override": False,
    "max_queue_size": 0,
}
# The defaults of each nested block, by the name of the field that holds it or a list of them.
_BLOCKS: dict[str, Config] = {
    "input": _TENSOR | {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False},
    "output": _TENSOR | {"label_filename": ""},
    "reshape": {"shape": []},
    "optimization": {
        "priority": "PRIORITY_DEFAULT",
        "input_pinned_memory": {"enable": True},
        "output_pinned_memory": {"enable": True},
        "gather_kernel_buffer_threshold": 0,
        "eager_batching": False,
    },
    "dynamic_batching": {
        "preferred_batch_size": [],
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": False,
        "priority_levels": 0,
        "default_priority_level": 0,
        "priority_queue_policy": {},
    },
    "default_queue_policy": _QUEUE_POLICY,
    "sequence_batching": {
        "max_sequence_idle_microseconds": 0,
        "control_input": [],
        "state": [],
        "iterative_sequence": False,
    },
    "control_input": {"name": "", "control": []},
    "control": {
        "kind": "CONTROL_SEQUENCE_START",
        "int32_false_true": [],
        "fp32_false_true": [],
        "bool_false_true": [],
        "data_type": "TYPE_INVALID",
    },
    "state": {
        "input_name": "",
        "output_name": "",
        "data_type": "TYPE_INVALID",
        "dims": [],
        "initial_state": [],
        "use_same_buffer_for_input_output": False,
        "use_growable_memory": False,
    },
    "initial_state": {"data_type": "TYPE_INVALID", "dims": [], "name": ""},
    "direct": {"max_queue_delay_microseconds": 0, "minimum_slot_utilization": 0},
    "oldest": {
        "max_candidate_sequences": 0,
        "preferred_batch_size": [],
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": False,
    },
    "batch_input": {
        "kind": "BATCH_ELEMENT_COUNT",
        "target_name": [],
        "data_type": "TYPE_INVALID",
        "source_input": [],
    },
    "batch_output": {
        "target_name": [],
        "kind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
        "source_input": [],
    },
    "response_cache": {"enable": False},
    "instance_group": _INSTANCE_GROUP,
    "rate_limiter": {"resources": [], "priority": 0},
    "resources": {"name": "", "global": False, "count": 0},
    "model_warmup": {"name": "", "batch_size": 0, "inputs": {}, "count": 0},
    "model_transaction_policy": {"decoupled": False},
}


def with_defaults(config: Config) -> Config:
    """A copy of `config` with every default filled in. Filling twice changes nothing."""
    config = deepcopy(config)
    # An ensemble has no instances, and its steps decide whether it is decoupled.
    if "ensemble_scheduling" in config:
        config["model_transaction_policy"] = {"decoupled": False}
    else:
        config.setdefault("optimization", {})
        if not config.get("instance_group"):
            config["instance_group"] = [{"name": config.get("name", "")}]
    config = _filled(config, _MODEL)

    for index, group in enumerate(config["instance_group"]):
        group["name"] = group["name"] or f"{config['name']}_{index}"
        group["count"] = max(group["count"], 1)
        if group["kind"] == "KIND_AUTO":
            group["kind"] = "KIND_CPU"

    policies = config.get("dynamic_batching", {}).get("priority_queue_policy", {})
    for level, policy in policies.items():
        policies[level] = _QUEUE_POLICY | policy

    sequences = config.get("sequence_batching", {})
    if sequences and not sequences["max_sequence_idle_microseconds"]:
        sequences["max_sequence_idle_microseconds"] = _SEQUENCE_IDLE_US

    batching = config.get("dynamic_batching") or sequences.get("oldest")
    if batching and not batching["preferred_batch_size"] and config["max_batch_size"] > 0:
        batching["preferred_batch_size"] = [config["max_batch_size"]]
    return config


def _filled(block: Config, defaults: Config) -> Config:
    filled = deepcopy(defaults) | block
    for name in block.keys() & _BLOCKS.keys():
        if isinstance(block[name], list):
            filled[name] = [_filled(item, _BLOCKS[name]) for item in block[name]]
        else:
            filled[name] = _filled(block[name], _BLOCKS[name])
    return filled
