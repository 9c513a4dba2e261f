"""Fits an engine's ranks to the GPUs that its instance was given."""

import math
from collections.abc import Sequence

from shoal.config.model import Config, InstanceSpec
from shoal.errors import ConfigError
from shoal.workers.backends.llm.description import Json


def with_ranks(options: Json, sizes: Sequence[str], instance: InstanceSpec, config: Config) -> Json:
    """`sizes` are the options whose product is the number of GPUs. The first is for tensors."""
    written = {key: options[key] for key in sizes if key in options}
    for key, size in written.items():
        if not str(size).isdecimal() or not int(size):
            raise ConfigError(f"{key} cannot be {size!r}", hint="give a whole number from 1")
    gpus, ranks = len(instance.devices), math.prod(map(int, written.values()))
    if 0 < gpus < ranks:
        raise ConfigError(
            f"{' x '.join(written)} asks for {ranks} GPUs, and the instance has {gpus}",
            ("instance_group",),
            f"list {ranks} in 'gpus', or use kind: KIND_MODEL",
        )
    listed = any(
        len(group["gpus"]) > 1 and instance.name.rpartition("_")[0] == group["name"]
        for group in config["instance_group"]
    )
    if listed and sizes[0] not in written and gpus > ranks:
        return options | {sizes[0]: gpus // ranks}
    return options
