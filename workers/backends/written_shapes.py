"""The shapes that a configuration gives the model's tensors, before it has been completed."""

from typing import Literal

from shoal.config.model import ANY_SIZE, Config, Shape
from shoal.errors import ConfigError

Side = Literal["input", "output"]


def written_shape(config: Config, side: Side, name: str) -> Shape | None:
    """The whole shape as the model is to see it, if the configuration says."""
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


def open_shape(config: Config, side: Side, name: str) -> Shape:
    """For a tensor whose rank the model leaves open: any size, on each axis that is written."""
    if (shape := written_shape(config, side, name)) is not None:
        return (ANY_SIZE,) * len(shape)
    if side == "output" and config[side] and all(each["name"] != name for each in config[side]):
        return ()  # It is not served.
    message = f"the model does not say how many axes its {side} {name!r} has"
    raise ConfigError(message, (side,), f"list that {side}, with its dims")
