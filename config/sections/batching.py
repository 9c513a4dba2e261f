"""Checks `dynamic_batching` and the strategies of `sequence_batching`, and builds a `Batching`."""

from bisect import bisect_left
from collections.abc import Iterator

from shoal.config.datatypes import float32
from shoal.config.model import Config, ModelOptions
from shoal.config.scheduling import Batching, QueuePolicy
from shoal.errors import ConfigError, FieldPath

# Configurations say "for ever" with the largest 64-bit number, and a deadline must fit in 64 bits.
LONGEST_NS = 10**18

_DYNAMIC = "dynamic_batching"


def check_written_batching(config: Config) -> None:
    """Raise `ConfigError` for a fault that no auto-completion could fix."""
    if config["max_batch_size"]:  # Otherwise the backend may yet set it.
        _check_preferred_sizes(config)
    if section := config.get(_DYNAMIC):
        _check_levels(section)
        _check_ordering(section)
    direct = config.get("sequence_batching", {}).get("direct")
    if direct and not 0 <= (share := direct["minimum_slot_utilization"]) <= 1:
        path = ("sequence_batching", "direct", "minimum_slot_utilization")
        hint = "give a share of the slots from 0 to 1, such as 0.5"
        raise ConfigError(f"minimum_slot_utilization is {share:g}", path, hint)


def batching(config: Config, *, direct: bool) -> Batching | None:
    """How a complete config's requests form batches. `direct` is `Sequences.direct`."""
    if direct:
        return _direct(config)
    _, section = _section(config)
    if not section:
        rows = config["max_batch_size"] or 1
        return Batching(preferred_rows=(rows,)) if "sequence_batching" in config else None
    _check_preferred_sizes(config)
    levels = section.get("priority_levels", 0)
    # Without a batch dimension there is nothing to wait for, but the queue's policy still holds.
    delay_us = section["max_queue_delay_microseconds"] if config["max_batch_size"] else 0
    policies = section["priority_queue_policy"] if levels else {}
    return Batching(
        preferred_rows=tuple(sorted(set(section["preferred_batch_size"]))) or (1,),
        max_delay_ns=nanoseconds(delay_us),
        policy=_policy(section.get("default_queue_policy")),
        levels=levels,
        default_level=section["default_priority_level"] if levels else 0,
        level_policies={int(level): _policy(policy) for level, policy in policies.items()},
        preserve_ordering=section["preserve_ordering"],
    )


def batching_warnings(config: Config, options: ModelOptions) -> Iterator[ConfigError]:
    """Yield the parts of `dynamic_batching` that Triton accepts but that will not work as meant."""
    section = config.get(_DYNAMIC)
    for name in ("default_priority_level", "priority_queue_policy"):
        if section and section[name] and not section["priority_levels"]:
            hint = "set priority_levels as well"
            yield ConfigError(f"{name!r} has no effect", (_DYNAMIC, name), hint)
    delay = "max_queue_delay_microseconds"
    if section and 0 < options.latency_target_ns <= nanoseconds(section[delay]):
        message = "a lone request waits for its batch to fill until after shoal.latency_target_ms"
        yield ConfigError(message, (_DYNAMIC, delay), "make the delay a small part of the target")


def nanoseconds(microseconds: int) -> int:
    return min(microseconds * 1000, LONGEST_NS)


def _section(config: Config) -> tuple[FieldPath, Config]:
    """The block that holds the preferred sizes and the delay. It is empty if there is none."""
    if "sequence_batching" in config:
        return ("sequence_batching", "oldest"), config["sequence_batching"].get("oldest", {})
    return (_DYNAMIC,), config.get(_DYNAMIC, {})


def _policy(block: Config | None) -> QueuePolicy:
    if not block:
        return QueuePolicy()
    return QueuePolicy(
        max_size=block["max_queue_size"],
        timeout_ns=nanoseconds(block["default_timeout_microseconds"]),
        allow_timeout_override=block["allow_timeout_override"],
        delays=block["timeout_action"] == "DELAY",
    )


def _direct(config: Config) -> Batching:
    """The direct strategy, whose preferred size is the fewest slots that meet the utilisation."""
    block = config["sequence_batching"].get("direct")
    if not block or not block["minimum_slot_utilization"]:
        return Batching(preferred_rows=(1,))
    slots, share = config["max_batch_size"] or 1, float32(block["minimum_slot_utilization"])
    # The field is a 32-bit float, in which 0.3 is a little over three tenths. The quotient is
    # rounded in the same way, so that 3 of 10 slots are enough.
    rows = bisect_left(range(slots), share, lo=1, key=lambda ready: float32(ready / slots))
    return Batching((rows,), max_delay_ns=nanoseconds(block["max_queue_delay_microseconds"]))


def _check_preferred_sizes(config: Config) -> None:
    limit = config["max_batch_size"]
    field, section = _section(config)
    for index, size in enumerate(section.get("preferred_batch_size", ())):
        path = (*field, "preferred_batch_size", index)
        if size < 1:
            raise ConfigError(f"a preferred batch size is {size}", path, "use sizes of 1 or more")
        if size > limit:
            message = f"the preferred batch size {size} is over max_batch_size, which is {limit}"
            raise ConfigError(message, path, "remove that size, or raise max_batch_size")


def _check_levels(section: Config) -> None:
    if not (levels := section["priority_levels"]):
        return
    hint = f"use a level from 1, which is the highest, to {levels}"
    if not 1 <= (default := section["default_priority_level"]) <= levels:
        message = f"default_priority_level is {default or 'not set'}"
        raise ConfigError(message, (_DYNAMIC, "default_priority_level"), hint)
    for level in section["priority_queue_policy"]:
        if not 1 <= int(level) <= levels:
            message = f"there is a queue policy for level {level}, and no such level"
            raise ConfigError(message, (_DYNAMIC, "priority_queue_policy", str(level)), hint)


def _check_ordering(section: Config) -> None:
    if not section["preserve_ordering"]:
        return
    if section["priority_levels"] > 1:
        message = "priorities change the order of requests, which preserve_ordering forbids"
        raise ConfigError(message, (_DYNAMIC, "priority_levels"), "remove one of the two")
    policies: dict[FieldPath, Config | None] = {
        ("default_queue_policy",): section.get("default_queue_policy")
    }
    for level, block in section["priority_queue_policy"].items():
        policies["priority_queue_policy", str(level)] = block
    for path, block in policies.items():
        if (policy := _policy(block)).delays and policy.timeout_ns:
            message = "DELAY changes the order of requests, which preserve_ordering forbids"
            hint = "use REJECT, or remove preserve_ordering"
            raise ConfigError(message, (_DYNAMIC, *path, "timeout_action"), hint)
