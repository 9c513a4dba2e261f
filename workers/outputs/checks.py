"""Checks a response's outputs against the configuration, in a worker and in `shoal.testing`."""

from collections.abc import Callable, Collection

from shoal.config.model import ModelSpec, Shape, TensorSpec
from shoal.config.shapes import fits, reshape, squeezed
from shoal.errors import Code, ShoalError


class OutputNames:
    """Decides which of a response's outputs the client gets."""

    def __init__(self, spec: ModelSpec) -> None:
        self._outputs = dict.fromkeys(tensor.name for tensor in spec.outputs).keys()
        states = spec.sequences.states if spec.sequences else ()
        self._states = [state.output_name for state in states]
        self._declared = {*self._outputs, *self._states}

    def to_send(self, given: Collection[str], requested: Collection[str] | None) -> Collection[str]:
        """Return the names in `given` that were requested, in the order that the model gave them.

        An empty `requested` asks for every output. A model may omit an output, and may give an
        undeclared one, which is dropped. Doing both at once suggests a misspelt name, and raises
        `ShoalError`.
        """
        wanted = requested or self._outputs
        for name in given:  # This runs for every response, and most hold just what is wanted.
            if name not in wanted:
                break
        else:
            return given
        if undeclared := [name for name in given if name not in self._declared]:
            needed = dict.fromkeys((*wanted, *self._states))
            if missing := [name for name in needed if name not in given]:
                raise ShoalError(
                    f"the model's response lacks {_listed(missing)}, and has "
                    f"{_listed(undeclared)}, which the configuration does not declare; "
                    "correct the name in the model or in its configuration",
                    Code.INTERNAL,
                )
        return [name for name in given if name in wanted]


class OutputShapes:
    """Compares an output's datatype and shape with its declaration."""

    def __init__(self, spec: ModelSpec, on_mismatch: Callable[[str, str], None]) -> None:
        """`on_mismatch` gets the name of an output that is not as declared, and how it differs."""
        self._batched = spec.max_batch_size > 0
        self._squeezes = spec.squeezes_outputs
        self._on_mismatch = on_mismatch

    def for_client(self, declared: TensorSpec, datatype: str, shape: Shape, rows: int) -> Shape:
        """Return the shape that the client sees, with any `reshape` undone.

        A shape that does not match the declaration is reported, and returned unchanged.
        """
        dims = declared.dims if declared.reshape is None else declared.reshape
        if self._squeezes and declared.reshape is None:
            dims = squeezed(dims)
        expected = (rows, *dims) if self._batched else dims
        matches = fits(shape, expected)
        if not matches or datatype != declared.datatype:
            self._on_mismatch(
                declared.name,
                f"output {declared.name!r} is {datatype} {list(shape)}, "
                f"but the configuration declares {declared.datatype} {list(expected)}",
            )
        if matches and declared.reshape is not None:
            return reshape(shape, declared.reshape, declared.dims)
        return shape


def _listed(names: list[str]) -> str:
    return f"output{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
