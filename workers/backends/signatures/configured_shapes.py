"""Reads tensors' shapes from a configuration that has not been auto-completed yet."""

from typing import Literal

from shoal.config.model import ANY_SIZE, Config, Shape
from shoal.errors import ConfigError

Side = Literal["input", "output"]


def configured_shape(config: Config, side: Side, name: str) -> Shape | None:
    """Return the whole shape that the model will see, or None if the configuration has none."""
    lead = (ANY_SIZE,) if config["max_batch_size"] else ()
    section = config.get("sequence_batching", {})
    entries = list(config[side])
    entries += [state | {"name": state[f"{side}_name"]} for state in section.get("state", ())]
    if side == "input":
        entries += [each | {"dims": [1]} for each in section.get("control_input", ())]
    for entry in entries:
        if entry["name"] != name:
            continue
        if entry.get("allow_ragged_batch"):
            return (ANY_SIZE,)
        if "reshape" in entry:
            return (*lead, *entry["reshape"].get("shape", ()))
        if entry.get("dims"):
            return (*lead, *entry["dims"])
    for entry in config.get("batch_input", ()):
        if name in entry["target_name"]:
            return (ANY_SIZE,) * (2 if entry["kind"] == "BATCH_ITEM_SHAPE" else 1)
    return None


def shape_for_unknown_rank(config: Config, side: Side, name: str) -> Shape:
    """Return a shape for a tensor whose rank the model's file does not give.

    It has the rank that the configuration gives, with every size variable.
    """
    if (shape := configured_shape(config, side, name)) is not None:
        return (ANY_SIZE,) * len(shape)
    if side == "output" and config[side] and all(each["name"] != name for each in config[side]):
        return ()  # The configuration leaves this output out, so its shape does not matter.
    message = f"the model does not say how many axes its {side} {name!r} has"
    raise ConfigError(message, (side,), f"list that {side}, with its dims")
