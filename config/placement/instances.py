"""Reads the `instance_group` section into instances, and their claims on the rate limiter."""

from collections import Counter

from shoal.config.model import Config, InstanceSpec
from shoal.config.scheduling import RateLimitResource, ResourceClaim
from shoal.errors import ConfigError

MAX_INSTANCES = 1024  # The limit for one version of a model. Each instance is a process.


def instance_specs(config: Config) -> tuple[InstanceSpec, ...]:
    """The instances that the groups ask for, before any has a device. Raises `ConfigError`."""
    instances: list[InstanceSpec] = []
    # Groups may share a name. Their numbering then continues, so that instance names are unique.
    numbered: Counter[str] = Counter()
    claims = claims_of(config)
    for index, group in enumerate(config["instance_group"]):
        if group["passive"]:
            continue
        if len(instances) + group["count"] > MAX_INSTANCES:
            message = f"a model can have at most {MAX_INSTANCES} instances"
            raise ConfigError(message, ("instance_group", index, "count"), "lower the count")
        name, kind = group["name"], group["kind"].removeprefix("KIND_")
        numbers = range(numbered[name], numbered[name] + group["count"])
        instances += (InstanceSpec(f"{name}_{number}", kind, claims[index]) for number in numbers)
        numbered[name] = numbers.stop
    if config["instance_group"] and not instances:
        message = "every instance is passive, so none would take requests"
        raise ConfigError(message, ("instance_group",), "remove 'passive' from a group")
    return tuple(instances)


def claims_of(config: Config) -> list[ResourceClaim]:
    """The claim of each group. A resource must be global in all groups or in none."""
    claims = []
    is_global: dict[str, bool] = {}
    for index, group in enumerate(config["instance_group"]):
        limiter = group.get("rate_limiter", {})
        resources: dict[str, RateLimitResource] = {}
        for position, block in enumerate(limiter.get("resources", ())):
            path = ("instance_group", index, "rate_limiter", "resources", position)
            name = block["name"]
            if is_global.setdefault(name, block["global"]) != block["global"]:
                message = f"the resource {name!r} is global in one place, and not in another"
                raise ConfigError(message, (*path, "global"), "make them agree, or rename one")
            if name in resources:
                message = f"the resource {name!r} is listed twice"
                raise ConfigError(message, (*path, "name"), "list it once, with the whole count")
            resources[name] = RateLimitResource(name, block["count"], block["global"])
        needed = tuple(resource for resource in resources.values() if resource.count)
        claims.append(ResourceClaim(needed, limiter.get("priority") or 1))
    return claims
