"""Checks the `state` entries of `sequence_batching`, and builds their `StateSpec`s."""

from collections.abc import Iterator

from shoal.config.datatypes import BY_CONFIG_NAME
from shoal.config.model import ANY_SIZE, Config, Shape
from shoal.config.scheduling import StateSpec
from shoal.config.shapes import fits
from shoal.errors import ConfigError, FieldPath


def states(config: Config) -> Iterator[tuple[FieldPath, StateSpec]]:
    """Every state, with the path of its entry. Raises `ConfigError`."""
    outputs = set()
    for index, block in enumerate(config.get("sequence_batching", {}).get("state", ())):
        path = ("sequence_batching", "state", index)
        state = _state(block, path)
        if state.output_name in outputs:
            message = f"more than one state is the output {state.output_name!r}"
            raise ConfigError(message, (*path, "output_name"), "give each a name of its own")
        outputs.add(state.output_name)
        yield path, state


def _state(block: Config, path: FieldPath) -> StateSpec:
    for field in ("input_name", "output_name"):
        if not block[field]:
            raise ConfigError(f"this state has no {field}", path, f'add {field}: "..."')
    subject = f"the state {block['input_name']!r}"
    if block["data_type"] not in BY_CONFIG_NAME:
        hint = "add one, such as data_type: TYPE_FP32"
        raise ConfigError(f"{subject} has no data_type", (*path, "data_type"), hint)
    dims = tuple(block["dims"])
    for axis, size in enumerate(dims):
        if size < ANY_SIZE:
            hint = "use a size, or -1 for any size"
            raise ConfigError(f"{subject} has a dimension of {size}", (*path, "dims", axis), hint)
    if len(block["initial_state"]) > 1:
        message = f"{subject} has more than one initial_state"
        raise ConfigError(message, (*path, "initial_state", 1), "keep one")

    initial_dims, data_file = tuple(1 if size == ANY_SIZE else size for size in dims), ""
    for initial in block["initial_state"]:
        initial_dims, data_file = _initial(initial, block, (*path, "initial_state", 0))
    datatype = BY_CONFIG_NAME[block["data_type"]].name
    return StateSpec(
        block["input_name"], block["output_name"], datatype, dims, initial_dims, data_file
    )


def _initial(initial: Config, state: Config, path: FieldPath) -> tuple[Shape, str]:
    """The shape of a state's first value, and the file that holds it, if any."""
    subject = f"the initial_state of {state['input_name']!r}"
    if initial["data_type"] != state["data_type"]:
        message = f"{subject} does not have the state's data_type"
        raise ConfigError(message, (*path, "data_type"), f"write data_type: {state['data_type']}")
    if not initial["name"]:
        raise ConfigError(f"{subject} has no name", path, 'add one, such as name: "initial"')
    dims = tuple(initial["dims"])
    if any(size < 0 for size in dims):
        hint = "replace each -1 with the size to start with"
        raise ConfigError(f"{subject} has a variable dimension", (*path, "dims"), hint)
    if not fits(dims, state["dims"]):
        message = f"{subject} has dims {list(dims)}, and the state {list(state['dims'])}"
        hint = "give a shape that fits the state's dims, without the batch dimension"
        raise ConfigError(message, (*path, "dims"), hint)
    # As in Triton, naming zero_data selects it, even as `false`.
    if not ("zero_data" in initial or initial.get("data_file")):
        raise ConfigError(f"{subject} has no data", path, "add zero_data: true or a data_file")
    return dims, initial.get("data_file", "")
