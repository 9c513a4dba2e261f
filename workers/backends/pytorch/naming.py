"""Triton's rules for which argument or result a configured name stands for."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from shoal.config.model import Config
from shoal.errors import ConfigError, FieldPath, did_you_mean
from shoal.workers.backends.pytorch.program import ProgramPort, TorchProgram
from shoal.workers.backends.signatures.supplied import supplied_inputs

_log: Final = logging.getLogger(__name__)

_INDEXED: Final = re.compile(r".*?__([0-9]{1,9})")
_SUBSCRIPTED: Final = re.compile(r"(ARGS|KWARGS|RESULT)(\[.*)?")

Names = dict[str, FieldPath]  # Each name, with its place in the configuration.


def bind_inputs(config: Config, program: TorchProgram) -> dict[str, int]:
    """Return the index of each input's port, including the inputs that the server supplies."""
    supplied = supplied_inputs(config)
    listed = {name: path for name, path in _listed(config, "input").items() if name not in supplied}
    # Where only order tells them apart, batch inputs come first, then controls, then states.
    supplied = dict(sorted(supplied.items(), key=lambda item: item[1][0]))
    if program.inputs is None:
        return {name: index for index, name in enumerate(listed | supplied)}
    return _bind("input", listed, supplied, program.inputs, program.is_archive)


def bind_outputs(config: Config, program: TorchProgram, in_order: bool) -> dict[str, int]:
    """Return the index of each output's port. With `in_order`, an index in a name is ignored."""
    listed = _listed(config, "output")
    states = {
        state["output_name"]: ("sequence_batching", "state", index)
        for index, state in enumerate(config.get("sequence_batching", {}).get("state", ()))
        if state["output_name"] not in listed
    }
    if in_order:
        return {name: index for index, name in enumerate(listed | states)}
    return _bind("output", listed, states, program.outputs, program.is_archive)


def index_in(name: str) -> int | None:
    """Return the index in a name of the form NAME__INDEX, or None for any other name."""
    return int(match[1]) if (match := _INDEXED.fullmatch(name)) else None


def _listed(config: Config, kind: str) -> Names:
    return {entry["name"]: (kind, index, "name") for index, entry in enumerate(config[kind])}


def _bind(
    kind: str,
    listed: Names,
    supplied: Mapping[str, FieldPath],
    ports: Sequence[ProgramPort] | None,
    is_archive: bool,
) -> dict[str, int]:
    """Bind the listed names, and then the supplied ones, to ports.

    One rule must fit all the listed names. The rules are tried in this order: the ports' own names,
    the form NAME__INDEX, and the order in the configuration.
    """
    uses = Counter(name for port in ports or () for name in port.names)
    known = {n: i for i, port in enumerate(ports or ()) for n in port.names if uses[n] == 1}
    paths = {**listed, **supplied}

    def unknown(name: str) -> ConfigError:
        names = ", ".join(repr(next(filter(known.__contains__, s.names))) for s in ports or ())
        hint = did_you_mean(name, known) or f"use one of its {kind}s: {names}"
        return ConfigError(f"{kind} {name!r} is not in the model", paths[name], hint)

    indexed = {name: index for name in paths if (index := index_in(name)) is not None}
    if listed.keys() <= known.keys():
        bound = {name: known[name] for name in listed}
    elif listed.keys() <= indexed.keys():
        bound = {name: indexed[name] for name in listed}
    else:
        bound = {name: index for index, name in enumerate(listed)}
        meant = [name for name in listed if name in known or _SUBSCRIPTED.fullmatch(name)]
        if is_archive and meant:
            raise unknown(next(name for name in listed if name not in known))
        for name, index in bound.items():
            if known.get(name, indexed.get(name, index)) != index:
                _log.warning(
                    "%s %r is taken as the model's %s %d, by its place in the configuration, "
                    "because the other names do not follow the same rule",
                    *(kind, name, kind, index),
                )
    bound |= {n: i for n in supplied if (i := known.get(n, indexed.get(n))) is not None}
    for name in (name for name in supplied if name not in bound):
        if not listed:
            raise unknown(name)
        bound[name] = min(set(range(len(bound) + 1)) - set(bound.values()))

    name_by_index: dict[int, str] = {}
    for name, index in bound.items():
        if ports is not None and index >= len(ports):
            message = f"{kind} {name!r} stands for the model's {kind} {index}, counting from 0"
            raise ConfigError(f"{message}, and it has only {len(ports)}", paths[name], "remove it")
        if (other := name_by_index.setdefault(index, name)) != name:
            message = f"{other!r} and {name!r} both stand for the model's {kind} {index}"
            raise ConfigError(message, paths[name], "give each its own index, as in NAME__1")
    return bound
