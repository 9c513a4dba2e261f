"""Checks the `sequence_batching` section, and builds its `Sequences`."""

from collections.abc import Iterator

import msgspec

from shoal.config.datatypes import BY_CONFIG_NAME
from shoal.config.model import Config, TensorSpec
from shoal.config.scheduling import ControlKind, ControlSpec, Sequences
from shoal.config.sections.batching import nanoseconds
from shoal.config.sections.states import states
from shoal.errors import ConfigError, FieldPath

_SECTION = "sequence_batching"
_FLAG_TYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


def sequences(config: Config) -> Sequences | None:
    """The model's `Sequences`, or None if its requests are independent. Raises `ConfigError`."""
    if not _needs_slots(config):
        return None
    section = config[_SECTION]
    controls, state_specs = dict(_controls(section)), dict(states(config))
    _check_unique(
        [
            *(((*path, "name"), control.name) for path, control in controls.items()),
            *(((*path, "input_name"), state.input_name) for path, state in state_specs.items()),
        ]
    )
    candidates = section.get("oldest", {}).get("max_candidate_sequences", 0)
    return Sequences(
        direct="oldest" not in section,
        slots=candidates if candidates > 0 else config["max_batch_size"] or 1,
        idle_ns=nanoseconds(section["max_sequence_idle_microseconds"]),
        controls=tuple(controls.values()),
        states=tuple(state_specs.values()),
    )


def supplied_names(config: Config) -> tuple[str, ...]:
    """The inputs that the server gives the model with each request: its controls and states."""
    section = config.get(_SECTION, {})
    controls = [each["name"] for each in section.get("control_input", ()) if each["control"]]
    return (*controls, *(state["input_name"] for state in section.get("state", ())))


def with_supplied_optional(
    config: Config, inputs: tuple[TensorSpec, ...]
) -> tuple[TensorSpec, ...]:
    """Make an input optional if the server supplies it as a control or a state.

    Triton requires clients to send such an input if it is also under `input`, and then drops it.
    """
    supplied = supplied_names(config)
    return tuple(
        msgspec.structs.replace(tensor, optional=True) if tensor.name in supplied else tensor
        for tensor in inputs
    )


def sequence_warnings(config: Config) -> Iterator[ConfigError]:
    """Yield the parts of the section that Triton accepts but that have no effect."""
    section, supplied = config.get(_SECTION, {}), supplied_names(config)
    for index, tensor in enumerate(config["input"]):
        if tensor["name"] in supplied:
            message = f"the server supplies {tensor['name']!r}, so a client's value is not used"
            yield ConfigError(message, ("input", index), "remove it from 'input'")
    for index, entry in enumerate(section.get("control_input", ())):
        if not entry["control"]:
            message = f"{entry['name']!r} has no 'control', so the model does not get it"
            yield ConfigError(message, (_SECTION, "control_input", index))
    if any(section.get("direct", {}).values()) and not _needs_slots(config):
        message = "an iterative model without controls or state has no slots to wait for"
        yield ConfigError(message, (_SECTION, "direct"), "use 'oldest' for a delay")


def _needs_slots(config: Config) -> bool:
    """Whether sequences are tied to instances. A stateless iterative model needs no such tie."""
    if (section := config.get(_SECTION)) is None:
        return False
    limited = section.get("oldest", {}).get("max_candidate_sequences", 0) > 0
    stateful = bool(section["control_input"] or section["state"])
    return limited or stateful or not section["iterative_sequence"]


def _controls(section: Config) -> Iterator[tuple[FieldPath, ControlSpec]]:
    names: dict[ControlKind, str] = {}
    for index, entry in enumerate(section["control_input"]):
        path, name = (_SECTION, "control_input", index), entry["name"]
        if not name:
            raise ConfigError("this control input has no name", path, 'add name: "..."')
        if len(entry["control"]) > 1:
            message = f"the control input {name!r} has more than one control"
            raise ConfigError(message, (*path, "control", 1), "give each its own control_input")
        for block in entry["control"]:
            control = _control(name, block, (*path, "control", 0))
            if control.kind in names:
                message = f"{names[control.kind]!r} and {name!r} are both {control.kind}"
                hint = "remove one, or change its kind"
                raise ConfigError(message, (*path, "control", 0, "kind"), hint)
            names[control.kind] = name
            yield path, control


def _control(name: str, block: Config, path: FieldPath) -> ControlSpec:
    subject = f"the control input {name!r}"
    if block["kind"] not in list(ControlKind):
        message = f"{subject} has the unknown kind {block['kind']!r}"
        raise ConfigError(message, (*path, "kind"), f"use one of {', '.join(ControlKind)}")
    kind = ControlKind(block["kind"])
    given = [field for field in _FLAG_TYPES if block[field]]
    if kind is ControlKind.ID:
        if given:
            message = f"{subject} holds the sequence's id, which is neither false nor true"
            raise ConfigError(message, (*path, given[0]), f"remove {given[0]!r}")
        if block["data_type"] not in _ID_TYPES:
            message = f"{subject} has no data_type that can hold a sequence's id"
            raise ConfigError(message, (*path, "data_type"), f"use one of {', '.join(_ID_TYPES)}")
        return ControlSpec(name, kind, BY_CONFIG_NAME[block["data_type"]].name)

    if len(given) != 1:
        message = f"{subject} needs exactly one of {', '.join(_FLAG_TYPES)}"
        hint = "keep the one of the model's type" if given else "add int32_false_true: [0, 1], say"
        raise ConfigError(message, (*path, *given[1:2]), hint)
    field, values = given[0], tuple(block[given[0]])
    if len(values) != 2:
        hint = "give the value for false, then the value for true"
        raise ConfigError(f"{field} needs 2 values, and has {len(values)}", (*path, field), hint)
    return ControlSpec(name, kind, _FLAG_TYPES[field], values)


def _check_unique(names: list[tuple[FieldPath, str]]) -> None:
    seen = set()
    for path, name in names:
        if name in seen:
            message = f"more than one control or state is the input {name!r}"
            raise ConfigError(message, path, "give each a name of its own")
        seen.add(name)
