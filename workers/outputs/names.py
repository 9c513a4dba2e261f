"""Which of a response's outputs are sent, alike in a worker and under `shoal.testing`."""

from collections.abc import Collection

from shoal.config.model import ModelSpec
from shoal.errors import Code, ShoalError


class OutputNames:
    def __init__(self, spec: ModelSpec) -> None:
        self._outputs = dict.fromkeys(tensor.name for tensor in spec.outputs).keys()
        states = spec.sequences.states if spec.sequences else ()
        self._states = [state.output_name for state in states]
        self._declared = {*self._outputs, *self._states}

    def to_send(self, given: Collection[str], requested: Collection[str] | None) -> Collection[str]:
        """Those of `given` that the client gets, in the model's order. No `requested` means all.

        A model may leave an output out, and may give one that is not declared, which is dropped.
        Both at once are taken for a misspelt name, and raise `ShoalError`.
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


def _listed(names: list[str]) -> str:
    return f"output{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
