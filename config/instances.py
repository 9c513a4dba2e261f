"""From the `instance_group` section of a configuration to the workers that it asks for."""

from collections import Counter

from shoal.config.errors import ConfigError
from shoal.config.model import Config, InstanceSpec

MAX_INSTANCES = 1024  # Of one version. Each is a process.


def instance_specs(config: Config) -> tuple[InstanceSpec, ...]:
    instances: list[InstanceSpec] = []
    # Groups may share a name. Their instances are then numbered on, so that none do.
    numbered: Counter[str] = Counter()
    for index, group in enumerate(config["instance_group"]):
        if group["passive"]:
            continue
        if len(instances) + group["count"] > MAX_INSTANCES:
            message = f"a model can have at most {MAX_INSTANCES} instances"
            raise ConfigError(message, ("instance_group", index, "count"), "lower the count")
        name, kind = group["name"], group["kind"].removeprefix("KIND_")
        numbers = range(numbered[name], numbered[name] + group["count"])
        instances += (InstanceSpec(f"{name}_{number}", kind) for number in numbers)
        numbered[name] = numbers.stop
    if config["instance_group"] and not instances:
        message = "every instance is passive, so none would take requests"
        raise ConfigError(message, ("instance_group",), "remove 'passive' from a group")
    return tuple(instances)
