"""What the four formats have in common once they are loaded, and the names of their ports."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from shoal.config.model import Shape


class ProgramPort(Struct, frozen=True):
    """One argument or result of a program."""

    # The names that a configuration may use. Auto-completion takes the first.
    names: tuple[str, ...]
    native_type: str = "Tensor"
    datatype: str | None = None  # None if the file does not say, or the protocol has no such type.
    shape: Shape | None = None  # None if the file does not say.
    required: bool = True
    max_rows: int | None = None  # The largest size of axis 0, if that is variable and has a limit.
    rows_symbol: str = ""  # Ports whose first axes are always equal have the same symbol.


class TorchProgram(Protocol):
    """A loaded model, in any of the four formats."""

    @property
    def is_archive(self) -> bool:
        """Whether the file names every input and output, so that an unknown name is suspect."""

    @property
    def inputs(self) -> Sequence[ProgramPort] | None:
        """The model's arguments, or None if it takes whatever the configuration lists, in order."""

    @property
    def outputs(self) -> Sequence[ProgramPort] | None:
        """The model's results, or None if only a run can show what they are."""

    @property
    def device(self) -> str:
        """The device that the inputs must be on, as torch names it."""

    def run(self, values: dict[int, Any], names: Sequence[str]) -> Any:
        """Run the model. `values` and the configured `names` are both indexed by port.

        If `outputs` is not None, the result is a list with a value for each of them.
        """


def leaf_paths(tree_spec: str) -> list[tuple[str, ...]]:
    """The keys and indexes that lead to each leaf of a serialised `torch.utils._pytree.TreeSpec`.

    It is read as JSON, so that a library's own classes need not be imported to name their fields.
    """
    return list(_paths(json.loads(tree_spec)[1]))


def _paths(node: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    if node["type"] is None:
        yield ()
    children = node["children_spec"]
    try:
        keys = json.loads(node["context"])
    except (TypeError, ValueError):
        keys = None
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its fields that are set, and then those that are None.
    if not isinstance(keys, list) or len(keys) != len(children):
        keys = range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from ((str(key), *rest) for rest in _paths(child))


def input_names(index: int, path: tuple[str, ...], argument: str = "") -> tuple[str, ...]:
    """Return the names that Triton accepts for an argument, such as INPUT__0 and ARGS[0].

    `path` is from `leaf_paths`. It starts with "0" for a positional argument, and "1" for a
    keyword.
    """
    prefix = "ARGS" if path[0] == "0" else "KWARGS"
    key = "" if path[-1].isdecimal() else path[-1]
    return _names(key, argument, f"INPUT__{index}", _subscripted(prefix, path[1:]))


def output_names(index: int, path: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names that Triton accepts for a result, such as OUTPUT__0 and RESULT[logits]."""
    key = path[0] if len(path) == 1 and not path[0].isdecimal() else ""
    return _names(key, f"OUTPUT__{index}", _subscripted("RESULT", path))


def _names(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, names)))


def _subscripted(prefix: str, path: tuple[str, ...]) -> str:
    return prefix + "".join(f"[{key}]" for key in path)
